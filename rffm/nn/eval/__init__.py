"""How well a classifier does on a Dataset."""

from rffm.nn.eval.accuracy import compute_accuracy, compute_accuracy_on_cross_sections, compute_topk_accuracy
from rffm.nn.eval.confusion import compute_confusion
from rffm.nn.eval.evaluation import Evaluation, evaluate

__all__ = [
    "Evaluation",
    "compute_accuracy",
    "compute_accuracy_on_cross_sections",
    "compute_confusion",
    "compute_topk_accuracy",
    "evaluate",
]
