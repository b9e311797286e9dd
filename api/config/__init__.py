"""Settings: their declarations, validation and TOML files, and the rules that derive one from another.

Also holds the algorithm registry, the loading and fingerprinting of user code, and the plan of which
processes a run uses. `covey.experiments` combines these into an `Experiment`.
"""
