"""Recordings to windows to PatchBatches."""

from rffm.data.batches import Batches, open_data, with_paths
from rffm.data.prepare import prepare_batch

__all__ = ["Batches", "open_data", "prepare_batch", "with_paths"]
