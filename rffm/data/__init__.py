"""Recordings to PatchBatches, and labelled Datasets. Names load on first use, so pretraining does without pandas."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
