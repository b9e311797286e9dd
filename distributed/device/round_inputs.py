"""What the host supplies to each round of a dispatch. The values equal those of the host loop."""

from typing import NamedTuple

import jax
import numpy as np

from covey.core.pytree import Array
from covey.envs.base.seeding import Stream

MAX_ROUNDS_PER_DISPATCH = 2048

# The constants of NumPy's `SeedSequence`, whose output is stable across versions.
_POOL_SIZE = 4
_ENTROPY_HASH = (0x43B0D7E5, 0x931E8875)  # the initial value and the multiplier
_OUTPUT_HASH = (0x8B51F9DD, 0x58F38DED)
_MIX_MULTIPLIERS = (np.uint32(0xCA01F9DD), np.uint32(0x4973F715))


class RoundInputs(NamedTuple):
    """The inputs of R consecutive rounds."""

    learning_key_data: Array  # [R, devices, 2]
    replay_key_data: Array  # [R, 2]
    progress: Array  # [R] the completed fraction of the run before the round
    update_count: Array  # [R]
    rollout_phase: Array  # [R] the round's index modulo `rollout_steps`


def pad_round_inputs(inputs: RoundInputs) -> RoundInputs:
    """Pad to `MAX_ROUNDS_PER_DISPATCH` rows, so that the number of rounds is not part of the program."""

    def pad_column(column: np.ndarray) -> np.ndarray:
        padded = np.zeros((MAX_ROUNDS_PER_DISPATCH, *column.shape[1:]), column.dtype)
        padded[: len(column)] = column
        return padded

    return jax.tree.map(pad_column, inputs)


def derive_key_table(seed: int, stream: Stream, *indices: np.ndarray) -> np.ndarray:
    """Return `derive_key_data` for each element of the broadcast `indices`, which are below 2**32.

    One `SeedSequence` for each round would take longer than a tenth of a small round.
    """
    pool = np.random.SeedSequence(seed, spawn_key=(stream,)).pool
    seed_word_count = max(-(-int(seed).bit_length() // 32), _POOL_SIZE)
    hash_count = _POOL_SIZE * (seed_word_count + 1)
    left_multiplier, right_multiplier = _MIX_MULTIPLIERS
    for index in indices:
        hashes = _hash_words(index.astype(np.uint32)[..., None], _ENTROPY_HASH, hash_count)
        pool = left_multiplier * pool - right_multiplier * hashes
        pool = pool ^ (pool >> 16)
        hash_count += _POOL_SIZE
    return _hash_words(pool, _OUTPUT_HASH, hash_count=0)[..., :2]


def _hash_words(words: np.ndarray, constants: tuple[int, int], hash_count: int) -> np.ndarray:
    """Hash [..., 4] words, each with the next state of a hash that has been applied `hash_count` times."""
    initial_value, multiplier = constants
    exponents = range(hash_count, hash_count + _POOL_SIZE + 1)
    states = np.array([initial_value * multiplier**exponent % 2**32 for exponent in exponents], np.uint32)
    words = (words ^ states[:-1]) * states[1:]
    return words ^ (words >> 16)
