"""A differentially private mean over episodes, as nested queries (McMahan et al. 2018).

Each query covers a subtree of an episode's contribution. That subtree is clipped to the query's own norm, and
its sum over episodes receives Gaussian noise in proportion to that norm. Together the queries form one
Gaussian mechanism with the run's `noise_multiplier`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import Meta

from covey.core.errors import InputError, format_validation_error
from covey.core.pytree import PyTree, flatten_with_paths, match_path_rules
from covey.core.schema import storage_keys
from covey.core.setting_types import OpenUnitInterval, PositiveFloat, PositiveInt
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Metrics
from covey.learners.batch_specs import LoggedEpisodes, PrivateBatchExtras

# Within this range, neither a clipping norm nor its noise underflows or overflows float32.
_MIN_SCALE = 1e-6
_MAX_SCALE = 1e6
BoundedScale = Annotated[float, Meta(ge=_MIN_SCALE, le=_MAX_SCALE)]

_CLIP_NORM_LEARNING_RATE = 0.2
_DEFAULT_PATTERN = ""  # stands for the parameters that no pattern matches

type ContributionFunction = Callable[[PyTree, PyTree], PyTree]
"""Maps one episode's sampled observations and actions to its `(gradients, residuals)`."""


@dataclass(frozen=True)
class PrivacySettings:
    privacy_epsilon: PositiveFloat | None = None
    """Privacy budget ε. Enables differential privacy, and ends the run before ε would exceed it."""
    privacy_delta: OpenUnitInterval = 1e-5
    """The δ of the (ε, δ) guarantee. It must be less than 1 / the number of episodes."""
    noise_multiplier: BoundedScale | None = None
    """Ratio of the noise to the clipping norm. Enables differential privacy. By default, the smallest
    ratio with which all the steps stay within privacy_epsilon."""
    sampling_rate: Annotated[float, Meta(gt=0, le=1)] = 0.1
    """Poisson sampling rate: the probability that an episode is in a private update."""
    episode_rows: PositiveInt = 16
    """Rows per episode: the number of random steps that a sampled episode contributes to an update."""
    privacy: dict[str, dict[str, float]] = field(default_factory=dict)
    """Clipping by parameter path: a table of clip (the norm), quantile (which the norm adapts to) and noise
    (relative to the other paths)."""

    def __post_init__(self) -> None:
        if self.is_private:
            return
        for setting in fields(PrivacySettings):
            value = getattr(self, setting.name)
            default = getattr(PrivacySettings, setting.name, {})  # the `privacy` table has no class attribute
            if value != default:
                raise InputError(
                    f"{setting.name}={value!r} needs privacy_epsilon or noise_multiplier. Without one of "
                    "them, the run is not private."
                )

    @property
    def is_private(self) -> bool:
        """Whether differential privacy is enabled."""
        return self.privacy_epsilon is not None or self.noise_multiplier is not None


class Query(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A Gaussian sum query. Its fields are the keys of a `privacy` table."""

    clip: BoundedScale = 1.0  # the limit on the L2 norm of a contribution; with `quantile`, its initial value
    quantile: OpenUnitInterval | None = None  # of the norms, which the limit tracks (Andrew et al. 2021)
    noise: BoundedScale = 1.0  # relative to the other queries


@storage_keys(
    clip_norms="bounds", episode_count="episodes", finite_indicator_sum="sound", update_count="updates"
)
class QueryState(NamedTuple):
    """The state of a `PrivateMean`. The episode and finite counts are means of noisy counts over updates."""

    clip_norms: jax.Array  # [queries]
    episode_count: jax.Array  # [] episodes in a batch
    finite_indicator_sum: (
        jax.Array
    )  # [] +½ for each episode with a finite contribution, and −½ for each other
    update_count: jax.Array  # []


class PrivateMean:
    """The private mean over episodes of `(gradients, residuals)`.

    There is a query for each group of parameters, one for the residuals of the observation statistics, and a
    last one that counts episodes: all of them, the finite ones, and those within each adaptive clipping norm.

    Args:
        settings: The privacy settings.
        gradient_shapes: The shapes of an episode's gradients.
        residual_shapes: The shapes of an episode's residuals.

    Raises:
        InputError: An entry of the `privacy` setting is invalid, or matches no parameter.
    """

    def __init__(self, settings: PrivacySettings, gradient_shapes: PyTree, residual_shapes: PyTree) -> None:
        self._settings = settings

        # Each parameter belongs to the query of the longest pattern that matches it.
        paths = flatten_with_paths(gradient_shapes).keys()
        matches = match_path_rules(paths, {pattern: pattern for pattern in settings.privacy}, "privacy")
        leaf_patterns = [matches.get(path, [_DEFAULT_PATTERN])[-1] for path in paths]
        self._patterns = list(dict.fromkeys(leaf_patterns))
        self._queries = [_parse_query(settings.privacy, pattern) for pattern in self._patterns]
        self._leaf_query_indices = [self._patterns.index(pattern) for pattern in leaf_patterns]
        self._target_quantiles = {
            index: query.quantile for index, query in enumerate(self._queries) if query.quantile
        }

        residual_leaves = jax.tree.leaves(residual_shapes)
        if residual_size := sum(leaf.size for leaf in residual_leaves):
            self._leaf_query_indices += [len(self._queries)] * len(residual_leaves)
            self._queries.append(Query(clip=math.sqrt(residual_size) / 2, noise=2.0))

        # An episode adds 1 to the first count, and ±½ to each of the indicator counts that follow.
        indicator_count = 1 + len(self._target_quantiles)
        self._leaf_query_indices.append(len(self._queries))
        self._queries.append(Query(clip=math.sqrt(1 + indicator_count / 4), noise=4.0))

        leaves, self._structure = jax.tree.flatten((gradient_shapes, residual_shapes))
        self._leaf_shapes = [*(leaf.shape for leaf in leaves), (1 + indicator_count,)]
        self._noise_offsets = np.cumsum([math.prod(shape) for shape in self._leaf_shapes])

        # Scale so that sum(noise_multipliers**-2) == noise_multiplier**-2. The run's `noise_multiplier` is
        # NaN if it has not been calibrated.
        relative_noise = np.array([query.noise for query in self._queries])
        noise_multiplier = settings.noise_multiplier or math.nan
        self.noise_multipliers = noise_multiplier * relative_noise * np.sqrt((relative_noise**-2).sum())

    @property
    def batch_spec(self) -> LoggedEpisodes:
        """The batches that `aggregate` needs."""
        noise_size = int(self._noise_offsets[-1])
        return LoggedEpisodes(self._settings.sampling_rate, self._settings.episode_rows, noise_size)

    def init(self) -> QueryState:
        """Return the initial state."""
        return QueryState(jnp.array([query.clip for query in self._queries]), *jnp.zeros(3))

    def aggregate_contributions(
        self, state: QueryState, compute_contribution: ContributionFunction, batch: Transition
    ) -> tuple[PyTree, QueryState]:
        """Compute the private mean of the episodes' contributions.

        Args:
            state: The current state.
            compute_contribution: Computes the contribution of one episode.
            batch: This device's episode slots for one update.

        Returns:
            The noisy mean of `(gradients, residuals)`, and the next state.
        """
        exact_sums = self.compute_clipped_sums(state.clip_norms, compute_contribution, batch)
        *sums, counts = self.add_noise(state.clip_norms, exact_sums, batch.extras)

        update_count = state.update_count + 1
        mean_counts = jnp.stack([state.episode_count, state.finite_indicator_sum])
        episode_count, finite_indicator_sum = mean_counts + (counts[:2] - mean_counts) / update_count
        count_noise_std = self.noise_multipliers[-1] * self._queries[-1].clip
        denominator = jnp.maximum(episode_count, count_noise_std + 1)
        clip_norms = self._adapt_clip_norms(state.clip_norms, counts[2:], denominator)

        # If the noisy counts show at six sigma that most contributions are not finite, a NaN ends the run.
        has_diverged = finite_indicator_sum < -6 * count_noise_std / jnp.sqrt(update_count)
        denominator = jnp.where(has_diverged, jnp.nan, denominator)
        mean = jax.tree.unflatten(self._structure, [total / denominator for total in sums])
        return mean, QueryState(clip_norms, episode_count, finite_indicator_sum, update_count)

    def compute_clipped_sums(
        self, clip_norms: jax.Array, compute_contribution: ContributionFunction, batch: Transition
    ) -> list[jax.Array]:
        """Sum each leaf of the clipped contributions, and the counts, over the episodes of all devices.

        Slots are processed in groups, up to the last group that has an occupied slot.
        """
        group_size = self.batch_spec.slot_group_size
        extras: PrivateBatchExtras = batch.extras

        def process_slot(is_occupied: jax.Array, obs: PyTree, action: PyTree) -> list[jax.Array]:
            return self._clip_contribution(clip_norms, compute_contribution(obs, action), is_occupied)

        def add_group(group_index: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            episode_slots = jax.tree.map(
                lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, group_index * group_size, group_size),
                (extras.is_occupied, batch.obs, batch.action),
            )
            contributions = jax.vmap(process_slot)(*episode_slots)
            return [total + leaf.sum(0) for total, leaf in zip(sums, contributions)]

        zeros = [jnp.zeros(shape, jnp.float32) for shape in self._leaf_shapes]
        group_count = -(-extras.is_occupied.sum() // group_size)  # ceiling division
        return parallel.all_reduce_sum(jax.lax.fori_loop(0, group_count, add_group, zeros))

    def add_noise(
        self, clip_norms: jax.Array, sums: list[jax.Array], extras: PrivateBatchExtras
    ) -> list[jax.Array]:
        """Add Gaussian noise to each sum. The devices gather its shards, so all add the same noise."""
        noise_by_leaf = jnp.split(parallel.all_gather(extras.noise[None])[0], self._noise_offsets)
        noise_stds = clip_norms * self.noise_multipliers
        return [
            total + noise_stds[query_index] * noise.reshape(total.shape)
            for total, query_index, noise in zip(sums, self._leaf_query_indices, noise_by_leaf)
        ]

    def get_metrics(self, state: QueryState) -> Metrics:
        """Return each adaptive clipping norm as the metric `clip/PATTERN`."""
        return {
            f"clip/{self._patterns[index] or '*'}": state.clip_norms[index]
            for index in self._target_quantiles
        }

    def _adapt_clip_norms(
        self, clip_norms: jax.Array, unclipped_counts: jax.Array, episode_count: jax.Array
    ) -> jax.Array:
        """Move each adaptive norm toward its target quantile, by a geometric update (Andrew et al. 2021)."""
        for (index, quantile), count in zip(self._target_quantiles.items(), unclipped_counts):
            unclipped_fraction = jnp.clip(0.5 + count / episode_count, -1, 2)
            quantile_error = unclipped_fraction - quantile
            clip_norm = clip_norms[index] * jnp.exp(-_CLIP_NORM_LEARNING_RATE * quantile_error)
            clip_norms = clip_norms.at[index].set(clip_norm.clip(_MIN_SCALE, _MAX_SCALE))
        return clip_norms

    def _clip_contribution(
        self, clip_norms: jax.Array, contribution: PyTree, is_occupied: jax.Array
    ) -> list[jax.Array]:
        """Return the clipped leaves of one slot's contribution, followed by its counts.

        A query's non-finite contribution becomes zero. Otherwise one episode could reveal its presence by
        ending the run.
        """
        leaves = jax.tree.leaves(contribution)
        squared_norms = [jnp.float32(0)] * len(self._queries)
        for leaf, query_index in zip(leaves, self._leaf_query_indices):
            squared_norms[query_index] += (leaf**2).sum()
        norms = jnp.sqrt(jnp.stack(squared_norms))
        scales = jnp.minimum(clip_norms / norms, 1)
        is_included = is_occupied & jnp.isfinite(norms)
        unclipped_indicators = [(norms[index] <= clip_norms[index]) - 0.5 for index in self._target_quantiles]
        clipped_leaves = [
            jnp.where(is_included[query_index], leaf * scales[query_index], 0)
            for leaf, query_index in zip(leaves, self._leaf_query_indices)
        ]
        finite_indicator = jnp.isfinite(norms).all() - 0.5
        counts = is_occupied * jnp.array([1.0, finite_indicator, *unclipped_indicators])
        return [*clipped_leaves, counts]


def _parse_query(tables: dict[str, Any], pattern: str) -> Query:
    """Return the query for `pattern`. Parameters without a table are clipped to their median norm."""
    if pattern not in tables:
        return Query(quantile=0.5)
    try:
        return msgspec.convert(tables[pattern], Query)
    except msgspec.ValidationError as error:
        reason = format_validation_error(error)
        raise InputError(
            f"privacy[{pattern!r}] must be a table of clip, quantile and noise: {reason}"
        ) from None
