"""Classifiers that take (batch, 1, 2, samples) and give logits."""

from rffm.nn.model.base import Model
from rffm.nn.model.cldnn import CLDNN
from rffm.nn.model.cnn import CNN
from rffm.nn.model.factory import build_model

__all__ = ["CLDNN", "CNN", "Model", "build_model"]
