"""Rollouts: the env runners that step chunks of envs with a policy, and the state that restores a chunk.

On a worker, `rollout_tasks` calls an `EnvRunner` (`env_runner`), of which there is one each for Python envs,
for JAX envs and for gradients through JAX envs. In the learner's process, `collection` gathers a training
run's rollouts, with `recovery_log` for fault tolerance and `codec_state` for compression.
"""
