"""The run: iteration, ranks, schedule, validation, metrics, checkpoints and failure artifacts."""

from rffm.pretrain.failure import Replay, replay
from rffm.pretrain.run import Outcome, pretrain

__all__ = ["Outcome", "Replay", "pretrain", "replay"]
