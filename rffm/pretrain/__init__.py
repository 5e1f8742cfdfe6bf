"""The run: iteration, schedule, validation, metrics and checkpoints."""

from rffm.pretrain.run import Outcome, pretrain

__all__ = ["Outcome", "pretrain"]
