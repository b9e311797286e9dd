"""Compression of the arrays that are sent between processes.

`codecs` compress single arrays, `tree_codec` applies them to the leaves of a pytree, and `rollout_packing`
removes duplicate observations and frames from a rollout.
"""
