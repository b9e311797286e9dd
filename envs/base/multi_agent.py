"""PettingZoo's parallel envs as Gymnasium envs, so that both are seeded, saved and closed the same way."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import Space

from covey.core.errors import InputError


class PettingZooAdapter(gymnasium.Env):
    """A PettingZoo `ParallelEnv` whose agents all have the same spaces.

    Its spaces are those of one agent. `reset` and `step` take and return dicts keyed by agent.
    """

    def __init__(self, parallel_env: Any) -> None:
        if not getattr(parallel_env, "possible_agents", None):
            raise InputError(f"{type(parallel_env).__name__} must set possible_agents in its constructor")
        self.parallel_env = parallel_env
        self.possible_agents = list(parallel_env.possible_agents)
        self.metadata = getattr(parallel_env, "metadata", {})
        self.observation_space = self._get_shared_space(parallel_env.observation_space, "observation")
        self.action_space = self._get_shared_space(parallel_env.action_space, "action")

    @property
    def active_agents(self) -> set[Any]:
        """The agents that are in the episode now."""
        agents = set(self.parallel_env.agents)
        if unknown_agents := agents.difference(self.possible_agents):
            raise InputError(f"the agent {unknown_agents.pop()!r} is not among the possible_agents")
        return agents

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset with a new seed from this adapter's generator.

        PettingZoo has no standard attribute for an env's generator. Seeding every episode makes each one
        reproducible from the state of the adapter's generator.
        """
        super().reset(seed=seed)
        return self.parallel_env.reset(seed=int(self.np_random.integers(2**30)))

    def step(self, action: dict[Any, Any]) -> Any:
        return self.parallel_env.step(action)

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def _get_shared_space(self, get_agent_space: Callable[[Any], Space], role: str) -> Space:
        first_agent, *other_agents = self.possible_agents
        first_space, *other_spaces = map(get_agent_space, self.possible_agents)
        for agent, space in zip(other_agents, other_spaces):
            if space != first_space:
                raise InputError(
                    f"the agents share one policy, but the {role} space of {agent} is {space}, and that of "
                    f"{first_agent} is {first_space}. Pad them to one space, as SuperSuit's wrappers do."
                )
        return first_space


def adapt_pettingzoo_env(env: Any) -> Any:
    """Wrap a PettingZoo `ParallelEnv` in a `PettingZooAdapter`. Return any other env unchanged.

    Raises:
        InputError: `env` uses PettingZoo's turn-based API.
    """
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.AECEnv):
            raise InputError(
                "the env is an AECEnv, PettingZoo's turn-based API, but Covey needs the env's parallel_env"
            )
        if isinstance(env, pettingzoo.ParallelEnv):
            return PettingZooAdapter(env)
    return env


def get_envs_per_instance(env: Any) -> int:
    """Return how many columns of a batch the env fills: its sub-envs, its possible agents, or 1."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.num_envs
    return len(env.unwrapped.possible_agents) if is_multi_agent(env) else 1


def is_multi_agent(env: Any) -> bool:
    """Return whether `env` is a `PettingZooAdapter`, or a wrapper around one."""
    return isinstance(getattr(env, "unwrapped", None), PettingZooAdapter)
