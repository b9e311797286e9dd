"""The built-in algorithms, one in each module.

`stochastic_actor` holds the actor that PPO, IMPALA, BC and IQL share, `off_policy` the settings that DQN and
SAC share, and `offline` the base of BC and IQL.
"""
