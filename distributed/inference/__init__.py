"""Learner inference: workers only step Python envs, and the policy runs in batches on the learner's device.

`collector` is the entry point. For each rollout it runs a `device_policy` against the workers' `env_stepping`
loops. The two exchange rows in the `step_format` through `channels`, which a `session` connects.
"""
