"""Refusing an experiment that cannot fit in memory, before anything of that size is allocated."""

import math

from gymnasium import Space, spaces

from covey.core.devices import get_local_devices
from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import tree_nbytes
from covey.distributed.cluster.connection import is_external_cluster
from covey.distributed.replay.batch_sampler import MAX_BATCHES_IN_FLIGHT
from covey.distributed.swarm.memory_limits import check_swarm_fits
from covey.envs.base.spaces import SpaceLayout, get_discrete_range
from covey.experiments.experiment import Experiment
from covey.learners.batch_specs import Logged
from covey.learners.learner import get_state_shapes

MAX_ACTION_OUTPUTS = 2**24

_MIN_OTHER_FIELD_BYTES = 10  # of a transition: an action, a reward and two flags
_STATE_COPIES = 2  # an update's input and its output
_MIN_PYTHON_ENV_BYTES = 2_000  # its wrappers, spaces and random generator


def check_action_size(action_space: Space) -> None:
    """Raise an `InputError` if a policy for `action_space` needs more than `MAX_ACTION_OUTPUTS` outputs."""
    output_count = 0
    for leaf in SpaceLayout(action_space, "action").leaves:
        is_continuous = isinstance(leaf.space, spaces.Box)
        outputs_per_entry = 1 if is_continuous else int(get_discrete_range(leaf.space).cardinality.max())
        output_count += math.prod(leaf.shape) * outputs_per_entry
    if output_count > MAX_ACTION_OUTPUTS:
        raise InputError(
            f"the action space needs {output_count:,} network outputs, but the limit is "
            f"{MAX_ACTION_OUTPUTS:,}. Split a large Discrete into a MultiDiscrete of smaller choices."
        )


def check_experiment_fits(experiment: Experiment) -> None:
    """Raise an `InputError` if the learner's state or its data exceed this learner host's memory.

    The sizes are lower bounds. The learner checks the rest when it has compiled its update.
    """
    state = get_state_shapes(experiment.algorithm)
    state_bytes = _STATE_COPIES * tree_nbytes(state)
    check_available_memory(
        state_bytes,
        f"training networks with {tree_nbytes(state.params) // 4:,} parameters",
        "Lower hidden, carry_size or the size of an embedding, or use smaller spaces.",
        get_local_devices()[0],
    )
    observation_bytes = SpaceLayout(experiment.env_properties.observation_space, "observation").row_bytes
    transition_bytes = 2 * observation_bytes + _MIN_OTHER_FIELD_BYTES
    if not experiment.algorithm.is_offline:
        _check_rollouts_fit(experiment, transition_bytes, tree_nbytes(state.params))
    elif isinstance(batch_spec := experiment.algorithm.reads, Logged):
        row_count = batch_spec.batch_size // experiment.run_settings.learner_hosts
        check_available_memory(
            MAX_BATCHES_IN_FLIGHT * row_count * transition_bytes,
            f"sampling batches with batch_size={batch_spec.batch_size:,}",
            "Lower batch_size.",
        )
    if experiment.swarm_settings and _has_local_envs(experiment):
        check_swarm_fits(experiment.swarm_settings.walkers, experiment.chunk_count // 2, observation_bytes)


def _check_rollouts_fit(experiment: Experiment, transition_bytes: int, weight_bytes: int) -> None:
    settings = experiment.run_settings
    env_count = settings.num_envs // settings.learner_hosts
    round_bytes = env_count * settings.rollout_steps * transition_bytes + weight_bytes
    required_bytes = (settings.lag + 1) * round_bytes
    if _has_local_envs(experiment) and not experiment.env_properties.is_jax:
        required_bytes += env_count * _MIN_PYTHON_ENV_BYTES
    check_available_memory(
        required_bytes,
        f"collecting rollouts with num_envs={settings.num_envs:,}, rollout_steps={settings.rollout_steps:,} "
        f"and lag={settings.lag:,}",
        "Lower one of them.",
    )


def _has_local_envs(experiment: Experiment) -> bool:
    """Return whether the envs run on this machine: in this process, or on a private cluster."""
    return not (experiment.deployment.worker_count and is_external_cluster(experiment.run_settings.address))
