import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey.envs import Transition
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment
from covey.learners.batch_specs import PrivateBatchExtras
from covey.learners.parallel import DeviceMesh
from covey.learners.privacy.dp_aggregation import PrivacySettings, PrivateMean
from jax_helpers import call_jitted
from toy_datasets import CARTPOLE_SPACES, write_cartpole_dataset

QUERIES = {"a": {"clip": 0.5, "noise": 2}, "b/*": {"clip": 3, "quantile": 0.8}}
GRADIENT_SHAPES = {"a": np.zeros(3000), "b": {"x": np.zeros(2000), "y": np.zeros(1000)}}
RESIDUAL_SHAPES = {"": np.zeros((2, 8))}
SLOT_COUNT = 64


def make_private_mean(noise_multiplier=1.5):
    settings = PrivacySettings(noise_multiplier=noise_multiplier, privacy=QUERIES)
    return PrivateMean(settings, GRADIENT_SHAPES, RESIDUAL_SHAPES)


def compute_contribution(obs, action):
    """Return a contribution whose norm is proportional to the scalar `obs`."""

    def compute_leaf(template):
        return obs * jnp.cos(obs + jnp.arange(template.size)).reshape(template.shape)

    return jax.tree.map(compute_leaf, (GRADIENT_SHAPES, RESIDUAL_SHAPES))


def make_batch(obs, is_occupied, noise):
    """Return the batch of one update, with a scalar observation in each slot."""
    batch = Transition(obs, (), (), (), (), (), PrivateBatchExtras(noise=noise, is_occupied=is_occupied))
    return jax.tree.map(lambda leaf: leaf[None], batch)


def shard_over_devices(function, device_count):
    """Compile `function(replicated, episodes)`, where `episodes` is a device's shard of a `make_batch`."""

    def step(replicated, batch):
        return function(replicated, jax.tree.map(lambda leaf: leaf[0], batch))

    jitted_step = jax.jit(DeviceMesh(jax.devices()[:device_count]).shard_step(step))
    return lambda replicated, batch: jax.device_get(jitted_step(replicated, batch))


@pytest.mark.parametrize("device_count", [1, 4])
def test_clipped_sums_without_one_episode_differ_by_at_most_clip_norm(device_count):
    private_mean = make_private_mean()
    clip_norms = call_jitted(private_mean.init).clip_norms
    obs = (10 ** np.random.default_rng(0).uniform(-4, 6, SLOT_COUNT)).astype(np.float32)
    obs[[15, 31, 47, 63]] = np.nan, np.inf, 1e30, 5
    noise = np.zeros(4, np.float32)
    compute_sums = shard_over_devices(
        lambda norms, episodes: private_mean.compute_clipped_sums(norms, compute_contribution, episodes),
        device_count,
    )
    full_sums = compute_sums(clip_norms, make_batch(obs, np.ones(SLOT_COUNT, bool), noise))

    slots_per_device = SLOT_COUNT // device_count
    distances = []
    for removed_slot in range(SLOT_COUNT):
        # The occupied slots must be a prefix of each device's slots.
        last_slot = (removed_slot // slots_per_device + 1) * slots_per_device - 1
        swapped_obs = obs.copy()
        swapped_obs[[removed_slot, last_slot]] = obs[[last_slot, removed_slot]]
        is_occupied = np.arange(SLOT_COUNT) != last_slot
        sums = compute_sums(clip_norms, make_batch(swapped_obs, is_occupied, noise))
        a, x, y, residuals, counts = (np.square(full - part).sum() for full, part in zip(full_sums, sums))
        distances.append(np.sqrt([a, x + y, residuals, counts]))

    np.testing.assert_allclose(np.max(distances, axis=0), clip_norms, rtol=1e-4)
    assert clip_norms[:2].tolist() == [0.5, 3]


@pytest.mark.parametrize("device_count", [1, 4])
def test_add_noise_with_sampler_noise_has_stated_variance(device_count):
    # The large network makes the sampler draw enough noise for `private_mean`.
    settings = {"data": write_cartpole_dataset(), "noise_multiplier": 1, "hidden": 1000}
    experiment = resolve_experiment("bc", None, CARTPOLE_SPACES | settings | {"devices": device_count})
    noise_by_update = make_coordinator(experiment).source._sample_batch(0).extras.noise
    private_mean = make_private_mean()

    def compute_noisy_sums(clip_norms, episodes):
        sums = private_mean.compute_clipped_sums(clip_norms, compute_contribution, episodes)
        return private_mean.add_noise(clip_norms, sums, episodes.extras)

    step = shard_over_devices(compute_noisy_sums, device_count)
    clip_norms = call_jitted(private_mean.init).clip_norms
    obs = np.zeros(SLOT_COUNT, np.float32)
    is_occupied = np.zeros(SLOT_COUNT, bool)
    sums_by_update = [step(clip_norms, make_batch(obs, is_occupied, noise)) for noise in noise_by_update]
    a, x, y, residuals, counts = map(np.stack, zip(*sums_by_update))

    multipliers = 1.5 * np.array([2, 1, 2, 4]) * np.sqrt(1 / 4 + 1 + 1 / 4 + 1 / 16)
    assert (1 / private_mean.noise_multipliers**2).sum() == pytest.approx(1 / 1.5**2)
    assert a.std() == pytest.approx(multipliers[0] * 0.5, rel=0.04)
    assert x.std() == pytest.approx(multipliers[1] * 3, rel=0.04)
    assert y.std() == pytest.approx(multipliers[1] * 3, rel=0.04)
    assert residuals.std() == pytest.approx(multipliers[2] * 2, rel=0.35)
    assert (counts != 0).all()
    assert len(np.unique(a)) > 0.99 * a.size
    assert abs(a.mean()) < 0.06


def test_adaptive_clip_norm_converges_to_quantile():
    private_mean = make_private_mean(noise_multiplier=0.01)
    obs = np.linspace(0.1, 1, SLOT_COUNT, dtype=np.float32)
    noise = np.zeros(private_mean.batch_spec.noise_size, np.float32)
    batch = make_batch(obs, np.ones(SLOT_COUNT, bool), noise)
    step = shard_over_devices(
        lambda state, episodes: private_mean.aggregate_contributions(state, compute_contribution, episodes),
        device_count=1,
    )

    state = call_jitted(private_mean.init)
    for _ in range(200):
        _, state = step(state, batch)

    # The 0.8 quantile of `obs` is 0.82, and the subtree "b" has 3000 cosines with a mean square of ½.
    assert state.clip_norms[1] == pytest.approx(0.82 * 1500**0.5, rel=0.03)
    assert state.clip_norms[0] == 0.5
