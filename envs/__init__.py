"""Envs: spaces, batches of Python envs and their snapshots, JAX envs, adapters, and dataset readers."""

from covey.envs.adapters.atari import Atari
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory
from covey.envs.jax_envs.base import AutoReset, JaxEnv, Step

__all__ = ["Atari", "AutoReset", "EnvFactory", "FrameStack", "JaxEnv", "Step", "Transition"]
