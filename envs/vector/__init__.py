"""Batches of Python envs that step together, with their rollout buffer and action log."""
