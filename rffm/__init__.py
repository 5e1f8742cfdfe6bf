"""Pretrain a foundation model on radio I/Q recordings. Names load on first use, so that the commands start quickly."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
