"""Differentially private learning: the aggregation of per-episode gradients, and observation statistics."""
