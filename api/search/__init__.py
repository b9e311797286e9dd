"""The entry points of swarm search, which trains no network.

`planner` has `covey.plan`, which searches an env for actions, `search_result` defines its result, and
`search_logger` prints and saves it. `minimizer` has `covey.minimize`, which minimizes a function. The
algorithms are in `covey.distributed.swarm`.
"""
