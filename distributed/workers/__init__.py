"""The worker pool, its backends, and its fault tolerance: timeouts, retries and load balancing."""
