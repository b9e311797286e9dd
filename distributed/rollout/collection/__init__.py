"""Fault-tolerant collection of a training run's rollouts from a `Pool`.

`rollout_collector` is the entry point. Its `scheduler` submits the calls to the workers, its `supervisor`
replaces workers that fail, and its `rebalancer` migrates chunks to shorten the rounds. None of them imports
Ray, so all can be driven through a `Pool` with any `WorkerBackend`.
"""
