"""Swarm search by Fractal Monte Carlo (Hernández Cerezo and Duran Ballester, arXiv:1803.05049).

A population of walkers searches an env whose state can be restored. In each epoch, every walker repeats a
random action for a few steps, and then walkers with a low virtual reward clone walkers with a higher one.
The package uses this for planning (`search`), for exploration during training (`exploration`), and for
minimizing a function (`minimizer`).
"""
