"""Joins light training rows to their histories, as tensors. See docs/training.md."""

from mutoscope.join.batch import Batch, Tensors
from mutoscope.join.dataset import JoinedDataset

__all__ = ["Batch", "JoinedDataset", "Tensors"]
