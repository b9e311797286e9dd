"""Samplers that produce each round's batch from an offline dataset."""

import math
import os
from typing import Protocol

import numpy as np

from covey.core.errors import InputError, RunError
from covey.core.memory import check_available_memory
from covey.core.pytree import PyTree
from covey.distributed.replay.batch_sampler import MAX_BATCHES_IN_FLIGHT
from covey.distributed.replay.offline_dataset import OfflineDataset
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.envs.datasets import DatasetReader
from covey.envs.datasets.episode_index import EpisodeIndex
from covey.learners.batch_specs import Logged, LoggedEpisodes, PrivateBatchExtras
from covey.learners.learner import Learner

PRIVATE_UPDATES_PER_ROUND = 10  # a constant, because it must not depend on the private data
_MAX_UPDATES_PER_ROUND = 100
_TARGET_ROUND_BYTES = 2**26
_MAX_OVERFLOW_PROBABILITY = 1e-20


class OfflineSampler(Protocol):
    """Produces the batch of each round from an offline dataset."""

    @property
    def updates_per_round(self) -> int:
        """The length of a batch's first axis."""

    @property
    def dataset_sha256(self) -> str | None:
        """The hash that checkpoints store to identify the dataset, or None if it must stay secret."""

    @property
    def is_reproducible(self) -> bool:
        """Whether `sample_batch` always returns the same batch for the same argument."""

    def sample_batch(self, completed_updates: int) -> Transition:
        """Return the [updates_per_round, ...] batch of the round that follows `completed_updates` updates."""


class UniformSampler:
    """An `OfflineSampler` that samples transitions uniformly, with replacement.

    A batch depends only on the seed and the number of completed updates, so the sampler has no state to save.
    """

    is_reproducible = True

    def __init__(self, reader: DatasetReader, spec: Logged, learner: Learner, seed: int) -> None:
        self._dataset = OfflineDataset(reader.read_batches(learner.algorithm.spaces, learner.algorithm.mask))
        self._batch_size = spec.batch_size
        self._host = learner.host
        self._seed = seed
        update_bytes = self._dataset.row_bytes * spec.batch_size
        self.updates_per_round = int(np.clip(_TARGET_ROUND_BYTES // update_bytes, 1, _MAX_UPDATES_PER_ROUND))
        self.dataset_sha256 = self._dataset.sha256

    def sample_batch(self, completed_updates: int) -> Transition:
        rng = np.random.default_rng(derive_key_data(self._seed, Stream.REPLAY, completed_updates))
        row_indices = rng.integers(len(self._dataset), size=(self.updates_per_round, self._batch_size))
        return self._dataset.gather_rows(self._host.get_shard(row_indices))


class PoissonEpisodeSampler:
    """An `OfflineSampler` for differential privacy, which includes each episode in a batch independently.

    The privacy accountant assumes this Poisson sampling. The randomness comes from the operating system and
    is never stored. Since the number of sampled episodes varies, a batch has a fixed number of episode slots,
    of which only some are occupied.

    Raises:
        InputError: `privacy_delta` is too large for the number of episodes, or a round does not fit in RAM.
    """

    updates_per_round = PRIVATE_UPDATES_PER_ROUND
    is_reproducible = False
    dataset_sha256 = None  # a hash would let an attacker confirm a guess at the data

    def __init__(self, reader: DatasetReader, spec: LoggedEpisodes, learner: Learner) -> None:
        algorithm = learner.algorithm
        episode_index = EpisodeIndex()
        self._dataset = OfflineDataset(reader.read_batches(algorithm.spaces, algorithm.mask), episode_index)
        self._rows_by_episode, self._episode_lengths = episode_index.group_rows()
        self._episode_offsets = self._episode_lengths.cumsum() - self._episode_lengths
        self._spec = spec
        self._device_count = learner.mesh.batch_sharding.num_devices

        episode_count = len(self._episode_lengths)
        privacy_delta = algorithm.settings.privacy_delta
        if privacy_delta * episode_count >= 1:
            raise InputError(
                f"privacy_delta is {privacy_delta}, but must be below 1/{episode_count}, "
                "the reciprocal of the number of episodes"
            )
        self._slots_per_device = _count_slots_per_device(spec, episode_count, self._device_count)
        self._slot_count = self._device_count * self._slots_per_device
        rows_per_round = self.updates_per_round * self._slot_count * spec.episode_rows
        check_available_memory(
            MAX_BATCHES_IN_FLIGHT * rows_per_round * self._dataset.row_bytes,
            "a round of private batches",
            "Lower sampling_rate or episode_rows.",
        )

    def sample_batch(self, completed_updates: int) -> Transition:
        rng = np.random.default_rng()
        samples = [self._sample_episode_slots(rng) for _ in range(self.updates_per_round)]
        row_indices, is_occupied = map(np.array, zip(*samples))
        noise_size = math.ceil(self._spec.noise_size / self._device_count) * self._device_count
        noise = _sample_secure_normal((self.updates_per_round, noise_size))
        transitions = self._dataset.gather_rows(row_indices)
        omitted: PyTree = ()  # private training reads only observations and actions
        return Transition(
            obs=transitions.obs,
            action=transitions.action,
            reward=np.zeros(is_occupied.shape, np.float32),
            terminated=omitted,
            truncated=omitted,
            next_obs=omitted,
            extras=PrivateBatchExtras(noise=noise, is_occupied=is_occupied),
        )

    def _sample_episode_slots(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sample the episodes of one update, and assign them to the devices' slots round-robin.

        Returns:
            The [slot_count, episode_rows] row indices, and a [slot_count] mask of the occupied slots.
        """
        episodes = np.flatnonzero(rng.random(len(self._episode_lengths)) < self._spec.sampling_rate)
        if len(episodes) > self._slot_count:
            raise RunError(
                "a private batch has more episodes than slots, which has a probability below "
                f"{_MAX_OVERFLOW_PROBABILITY}. Resume the run."
            )
        local_slots, devices = np.divmod(np.arange(len(episodes)), self._device_count)
        slots = devices * self._slots_per_device + local_slots
        step_indices = rng.integers(
            self._episode_lengths[episodes, None], size=(len(episodes), self._spec.episode_rows)
        )
        row_indices = np.zeros((self._slot_count, self._spec.episode_rows), int)
        row_indices[slots] = self._rows_by_episode[self._episode_offsets[episodes, None] + step_indices]
        return row_indices, np.isin(np.arange(self._slot_count), slots)


def _count_slots_per_device(spec: LoggedEpisodes, episode_count: int, device_count: int) -> int:
    """Return enough slots, in whole slot groups, that the probability of an overflow is negligible."""
    from scipy.special import bdtrc

    tail_probabilities = bdtrc(np.arange(episode_count), episode_count, spec.sampling_rate)
    max_sampled_count = np.count_nonzero(tail_probabilities > _MAX_OVERFLOW_PROBABILITY)
    group_count = max(math.ceil(max_sampled_count / device_count / spec.slot_group_size), 1)
    return group_count * spec.slot_group_size


def _sample_secure_normal(shape: tuple[int, ...]) -> np.ndarray:
    """Sample standard normal noise from the operating system's cryptographic generator."""
    from scipy.special import ndtri

    random_52_bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> 12
    return ndtri((random_52_bits + 0.5) / 2**52).astype(np.float32).reshape(shape)
