"""What a training run or a search writes: its directory, lock, metrics, policy files and console output."""
