"""Experiments: the complete, validated description of a training run.

`resolver` builds an `Experiment` from a user's arguments, and `resumption` from a run directory. `factory`
creates its training loop, and `serialization` its `config.toml`. `warm_start` implements `init_from`.
"""
