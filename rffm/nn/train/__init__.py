"""Training loops, and the listeners that hear of their progress."""

from rffm.nn.train.base import TrainingStrategy
from rffm.nn.train.factory import build_trainer
from rffm.nn.train.printing_training_listener import PrintingTrainingListener, ProgressTrainingListener
from rffm.nn.train.standard import StandardTrainingStrategy
from rffm.nn.train.training_listener import TrainingListener

__all__ = [
    "PrintingTrainingListener",
    "ProgressTrainingListener",
    "StandardTrainingStrategy",
    "TrainingListener",
    "TrainingStrategy",
    "build_trainer",
]
