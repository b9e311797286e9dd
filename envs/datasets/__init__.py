"""Readers of offline datasets: JSON Lines, CSV, Parquet, HDF5, Minari, and RLlib's batches and episodes.

No reader executes code from a dataset.
"""

from covey.envs.datasets.column_names import ReaderVersion
from covey.envs.datasets.discovery import DatasetReader
from covey.envs.datasets.schema import ActionUnits, TransitionBatch

__all__ = ["ActionUnits", "DatasetReader", "ReaderVersion", "TransitionBatch"]
