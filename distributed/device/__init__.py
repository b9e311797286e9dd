"""On-device training: rollout, replay, update and statistics of a JAX env in one compiled program.

`loop` is the `TrainingLoop`. For each dispatch, `round_inputs` tabulates what its rounds need from the host,
`dispatcher` passes that to the compiled `program`, and the statistics of `episode_window` come back.
`replay_ring` and `priority_tree` are the replay buffer as pure functions. `replay_sampler` gives the host
loop the same buffer, so that both loops have the same result. `eligibility` chooses between the loops.
"""
