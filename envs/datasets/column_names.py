"""The names under which logs store each field, and the columns that identify a log's writer."""

import itertools
from collections.abc import Container, Mapping
from typing import Literal

ReaderVersion = Literal["v1", "v2"]
"""The rules by which a dataset is read. Runs of format 1 keep "v1", so that they resume on the same rows."""

TIME_LIMIT_KEY = "TimeLimit.truncated"  # the key under which Gym reports a timeout in `info`

# The accepted column names for each field, in order of precedence.
_V1_NAMES_BY_FIELD = {
    "obs": ("obs", "observation", "observations"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "terminated": ("terminateds", "terminated", "terminations", "dones", "done"),
    "truncated": ("truncateds", "truncated", "truncations"),
    "next_obs": ("new_obs", "next_obs", "next_observation", "next_observations"),
    "episode": ("eps_id", "episode_id", "episode"),
}
INFO_NAMES = ("infos", "info")
_TERMINATED_NAMES = ("terminateds", "terminated", "terminations", "termination", "is_terminated")
_DONE_NAMES = ("dones", "done", "is_done")
# Unlike Gymnasium's `terminated`, these columns may also be set on a timeout.
DONE_COLUMN_NAMES = ("terminals", "terminal", "is_terminal", *_DONE_NAMES)
_TRUNCATED_NAMES = (*_V1_NAMES_BY_FIELD["truncated"], "truncation", "is_truncated", "trunc", "truncs")
_TIMEOUT_NAMES = ("timeouts", "timeout", "time_outs", "time_out", "timed_out", "is_timeout")
# The keys under which an `info` may report a timeout, in order of precedence.
INFO_TIMEOUT_KEYS = (TIME_LIMIT_KEY, "truncated", "timeout", "timeouts", "time_outs")
COLUMN_NAMES_BY_FIELD = _V1_NAMES_BY_FIELD | {
    "terminated": (*_TERMINATED_NAMES, *DONE_COLUMN_NAMES),
    "truncated": _TRUNCATED_NAMES,
    "done": _DONE_NAMES,
    "timeout": _TIMEOUT_NAMES,
    "info": (
        TIME_LIMIT_KEY,
        *map("".join, itertools.product(INFO_NAMES, "./", INFO_TIMEOUT_KEYS)),
        *INFO_NAMES,
    ),
    "step": ("t",),  # RLlib's index of a step within its episode
}
NAMES_BY_VERSION: dict[ReaderVersion, Mapping[str, tuple[str, ...]]] = {
    "v1": _V1_NAMES_BY_FIELD,
    "v2": COLUMN_NAMES_BY_FIELD,
}
REQUIRED_FIELDS = ("obs", "action", "reward", "terminated", "next_obs")

# A marker is a column whose presence, and not whose values, shows that RLlib wrote the log.
RLLIB_FORMAT_MARKER = "type"  # stands for RLlib's own containers: a sample batch or an episode
RLLIB_DISTRIBUTION_MARKER = "action_dist_inputs"
RLLIB_POLICY_MARKERS = (RLLIB_DISTRIBUTION_MARKER, "action_prob", "action_logp")
RLLIB_MARKER_COLUMNS = (*RLLIB_POLICY_MARKERS, "unroll_id", "agent_index", "module_id", "weights_seq_no")


def list_column_names(names_by_field: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Return each accepted column name once."""
    return tuple(dict.fromkeys(itertools.chain.from_iterable(names_by_field.values())))


COLUMN_NAMES = list_column_names(COLUMN_NAMES_BY_FIELD)


def find_rllib_markers(available_names: Container[str]) -> frozenset[str]:
    """Return the columns among `available_names` that show that RLlib wrote them."""
    # Other loggers also have columns such as `action_prob`, but do not call the next observation `new_obs`.
    candidates = RLLIB_MARKER_COLUMNS if "new_obs" in available_names else (RLLIB_DISTRIBUTION_MARKER,)
    return frozenset(name for name in candidates if name in available_names)
