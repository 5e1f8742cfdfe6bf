"""The learning rate over a run."""

from rffm.config import TrainConfig


def learning_rate_factor(step: int, train: TrainConfig) -> float:
    """A linear warm-up, a constant, then a linear decay. Steps count from 1, and none has a factor of zero."""
    decay_steps = round(train.decay_share * train.steps)
    return min(step / max(1, train.warmup_steps), 1.0, (train.steps - step + 1) / (decay_steps + 1))
