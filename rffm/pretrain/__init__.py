"""The training loop, which fine-tuning runs too: ranks, schedule, validation, metrics, checkpoints and failures."""

from rffm.pretrain.failure import Replay, replay
from rffm.pretrain.run import Outcome, pretrain

__all__ = ["Outcome", "Replay", "pretrain", "replay"]
