"""The interface of envs written in JAX, their auto-resetting batch, and the built-in control tasks."""
