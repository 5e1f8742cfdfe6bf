"""The classifier toolkit, on the module paths of rfml.nn. They load on first use, so a model does without pandas."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
