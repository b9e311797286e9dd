"""A chunk of multi-agent envs, with one column for each possible agent."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covey.core.errors import InputError
from covey.envs.vector.env_calls import require_scalar_reward, reset_env
from covey.envs.vector.rollout_buffer import RolloutBuffer
from covey.envs.vector.single_env_batch import SingleEnvBatch


class MultiAgentEnvBatch(SingleEnvBatch):
    """A batch of `PettingZooAdapter`s. An agent's rows are marked as not valid while it is inactive."""

    has_invalid_steps = True

    def iterate_env_actions(self, action_leaves: list[np.ndarray]) -> Iterator[Any]:
        """Yield, for each env, a tuple with the action of each possible agent."""
        return itertools.batched(
            self.action_layout.iterate_rows(action_leaves), self.columns_per_env, strict=True
        )

    def reset_one(self, env_index: int, seed: int | None = None) -> None:
        observations, infos = reset_env(self.envs[env_index], seed)
        active_agents = self.envs[env_index].unwrapped.active_agents
        if not active_agents:
            raise InputError("there are no agents after reset")
        self._update_observations(env_index, active_agents, observations, infos)

    def _step_env(self, env_index: int, env: Any, actions: Any, buffer: RolloutBuffer, t: int) -> None:
        columns_by_agent = self._get_columns_by_agent(env_index)
        acting_agents = env.unwrapped.active_agents
        observations, rewards, terminations, truncations, infos = env.step(
            {agent: action for agent, action in zip(columns_by_agent, actions) if agent in acting_agents}
        )
        if not isinstance(rewards, Mapping) or rewards.keys() - columns_by_agent.keys():
            raise InputError(f"the rewards must be a dict keyed by agent, but are {rewards!r:.80}")

        active_agents = env.unwrapped.active_agents
        done_agents = set()
        for agent, column in columns_by_agent.items():
            buffer.valid[t, column] = agent in acting_agents
            if agent not in acting_agents:
                buffer.reward[t, column] = 0
                continue
            buffer.reward[t, column] = require_scalar_reward(rewards.get(agent, 0))
            buffer.write_info(t, column, infos.get(agent))
            terminated = bool(terminations.get(agent))
            truncated = bool(truncations.get(agent))
            if terminated or truncated or agent not in active_agents:
                done_agents.add(agent)
                buffer.terminated[t, column] = terminated
                buffer.truncated[t, column] = truncated or not terminated  # it may leave without either flag
                self._write_final_observation(observations.get(agent), infos.get(agent), buffer, t, column)

        if not active_agents - done_agents:
            self.action_log.record_reset(env_index, env, self.global_rng.is_used)
            self.reset_one(env_index)
        elif inconsistent_agents := active_agents & done_agents:
            raise InputError(
                f"the episode of the agent {inconsistent_agents.pop()!r} has ended, "
                "but it is still among the env's agents"
            )
        else:
            self._update_observations(env_index, active_agents, observations, infos)

    def _write_final_observation(
        self, obs: Any, info: Any, buffer: RolloutBuffer, t: int, column: int
    ) -> None:
        """Write an agent's final observation, or its previous one if it left without any."""
        if obs is None:
            for final_leaf, leaf in zip(buffer.final_obs, buffer.obs):
                final_leaf[t, column] = leaf[t, column]
        else:
            obs = self._merge_info(obs, info, mask_required=False)
            self._write_observation(obs, buffer.final_obs, (t, column))

    def _update_observations(
        self, env_index: int, active_agents: set[Any], observations: Any, infos: Any
    ) -> None:
        """Write each agent's observation to `self.obs`, with a valid placeholder for an inactive agent."""
        for agent, column in self._get_columns_by_agent(env_index).items():
            self.is_inactive[column] = agent not in active_agents
            if agent not in active_agents:
                for leaf, target in zip(self.observation_layout.leaves, self.obs):
                    target[column] = leaf.get_placeholder_value()
            elif agent in observations:
                obs = self._merge_info(observations[agent], infos.get(agent))
                self._write_observation(obs, self.obs, column)
            else:
                raise InputError(f"the agent {agent!r} has no observation")

    def _get_columns_by_agent(self, env_index: int) -> dict[Any, int]:
        agents = self.envs[env_index].unwrapped.possible_agents
        return {agent: column for column, agent in enumerate(agents, env_index * self.columns_per_env)}
