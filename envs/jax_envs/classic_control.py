"""The classic control tasks as JAX envs, with the same dynamics and constants as in Gymnasium."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from covey.envs.jax_envs.base import JaxEnv, Step


def _make_symmetric_box(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _normalize_angle(angle: jax.Array) -> jax.Array:
    return (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi


@dataclass
class CartPole(JaxEnv):
    """CartPole-v1. The state is the cart's position and the pole's angle, each with its velocity."""

    max_episode_steps: int | None = 500

    max_position = 2.4
    max_angle = np.radians(12)
    observation_space = _make_symmetric_box(2 * max_position, np.inf, 2 * max_angle, np.inf)
    action_space = Discrete(2)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Step:
        gravity = 9.8
        pole_mass = 0.1
        total_mass = 1.1
        half_length = 0.5
        dt = 0.02

        _, velocity, angle, angular_velocity = state
        sin = jnp.sin(angle)
        cos = jnp.cos(angle)
        mass_offset = pole_mass * half_length / total_mass
        force = 20.0 * action - 10.0
        base_acceleration = force / total_mass + mass_offset * angular_velocity**2 * sin
        angular_acceleration = (gravity * sin - base_acceleration * cos) / (
            half_length * 4 / 3 - mass_offset * cos**2
        )
        acceleration = base_acceleration - mass_offset * angular_acceleration * cos
        state = state + dt * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        terminated = (jnp.abs(state[0]) > self.max_position) | (jnp.abs(state[2]) > self.max_angle)
        return Step(state, obs=state, reward=1.0, terminated=terminated)


@dataclass
class Pendulum(JaxEnv):
    """Pendulum-v1. The state is the angle from upright and the angular velocity."""

    g: float = 10.0
    max_episode_steps: int | None = 200

    observation_space = _make_symmetric_box(1, 1, 8)
    action_space = _make_symmetric_box(2)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([jnp.pi, 1.0])
        return state, self._get_observation(state)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Step:
        dt = 0.05
        torque = action[0]
        angle, velocity = state
        cost = _normalize_angle(angle) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
        acceleration = 1.5 * self.g * jnp.sin(angle) + 3 * torque
        velocity = (velocity + dt * acceleration).clip(-8, 8)
        state = jnp.stack([angle + dt * velocity, velocity])
        return Step(state, obs=self._get_observation(state), reward=-cost)

    def _get_observation(self, state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


@dataclass
class Acrobot(JaxEnv):
    """Acrobot-v1. The state is the angles of the shoulder and the elbow, then their angular velocities."""

    max_episode_steps: int | None = 500

    max_velocities = np.array([4 * np.pi, 9 * np.pi], np.float32)
    observation_space = _make_symmetric_box(1, 1, 1, 1, *max_velocities)
    action_space = Discrete(3)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self._get_observation(state)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Step:
        dt = 0.2
        torque = action - 1.0
        # One step of the fourth-order Runge-Kutta method.
        k1 = self._compute_derivatives(state, torque)
        k2 = self._compute_derivatives(state + dt / 2 * k1, torque)
        k3 = self._compute_derivatives(state + dt / 2 * k2, torque)
        k4 = self._compute_derivatives(state + dt * k3, torque)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        angles = _normalize_angle(state[:2])
        velocities = state[2:].clip(-self.max_velocities, self.max_velocities)
        state = jnp.concatenate([angles, velocities])
        tip_height = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1])
        terminated = tip_height > 1
        return Step(state, obs=self._get_observation(state), reward=terminated - 1.0, terminated=terminated)

    def _compute_derivatives(self, state: jax.Array, torque: jax.Array) -> jax.Array:
        """Return d(state)/dt for two links of unit mass, length and inertia, as in Sutton and Barto."""
        shoulder, elbow, shoulder_velocity, elbow_velocity = state
        inertia = 3.5 + jnp.cos(elbow)
        coupling = 1.25 + jnp.cos(elbow) / 2
        coriolis = jnp.sin(elbow) / 2
        elbow_gravity = 4.9 * jnp.sin(shoulder + elbow)
        shoulder_bias = (
            14.7 * jnp.sin(shoulder)
            + elbow_gravity
            - coriolis * elbow_velocity * (elbow_velocity + 2 * shoulder_velocity)
        )
        net_torque = (
            torque + coupling / inertia * shoulder_bias - coriolis * shoulder_velocity**2 - elbow_gravity
        )
        elbow_acceleration = net_torque / (1.25 - coupling**2 / inertia)
        shoulder_acceleration = -(coupling * elbow_acceleration + shoulder_bias) / inertia
        return jnp.stack([shoulder_velocity, elbow_velocity, shoulder_acceleration, elbow_acceleration])

    def _get_observation(self, state: jax.Array) -> jax.Array:
        shoulder, elbow, *velocities = state
        return jnp.stack([jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *velocities])


@dataclass
class _MountainCarBase(JaxEnv):
    """The dynamics of both mountain car tasks. The state is the car's position and velocity."""

    goal_velocity: float = 0.0

    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def _apply_force(
        self, state: jax.Array, force: jax.Array, goal_position: float
    ) -> tuple[jax.Array, jax.Array]:
        """Return the next state, and whether the car has reached the goal."""
        position, velocity = state
        velocity = (velocity + force - 0.0025 * jnp.cos(3 * position)).clip(-0.07, 0.07)
        position = (position + velocity).clip(-1.2, 0.6)
        velocity = jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)
        next_state = jnp.stack([position, velocity])
        return next_state, (position >= goal_position) & (velocity >= self.goal_velocity)


@dataclass
class MountainCar(_MountainCarBase):
    """MountainCar-v0."""

    max_episode_steps: int | None = 200

    action_space = Discrete(3)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Step:
        state, terminated = self._apply_force(state, 0.001 * (action - 1), goal_position=0.5)
        return Step(state, obs=state, reward=-1.0, terminated=terminated)


@dataclass
class MountainCarContinuous(_MountainCarBase):
    """MountainCarContinuous-v0."""

    max_episode_steps: int | None = 999

    action_space = _make_symmetric_box(1)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Step:
        state, terminated = self._apply_force(state, 0.0015 * action[0], goal_position=0.45)
        reward = 100.0 * terminated - 0.1 * action[0] ** 2
        return Step(state, obs=state, reward=reward, terminated=terminated)


class BuiltInEnv(NamedTuple):
    """A built-in JAX env, and the id of the Gymnasium env that it reproduces."""

    env_class: type[JaxEnv]
    gymnasium_id: str


# Each env has a short name and a name with the Gymnasium id.
BUILT_IN_ENVS = {
    name: built_in_env
    for short_name, built_in_env in (
        ("jax/CartPole", BuiltInEnv(CartPole, "CartPole-v1")),
        ("jax/Pendulum", BuiltInEnv(Pendulum, "Pendulum-v1")),
        ("jax/Acrobot", BuiltInEnv(Acrobot, "Acrobot-v1")),
        ("jax/MountainCar", BuiltInEnv(MountainCar, "MountainCar-v0")),
        ("jax/MountainCarContinuous", BuiltInEnv(MountainCarContinuous, "MountainCarContinuous-v0")),
    )
    for name in (short_name, f"jax/{built_in_env.gymnasium_id}")
}
