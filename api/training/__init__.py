"""Running an experiment: `train`, `resume` and `debug`, with callbacks, checkpoints and multiple seeds."""
