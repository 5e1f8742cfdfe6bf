"""The learning rate over a run."""

from rffm.config import TrainConfig


def last_before_decay(train: TrainConfig) -> int:
    """Up to this step, a run is the same as any longer one."""
    return train.steps - round(train.decay_share * train.steps)


def learning_rate_factor(step: int, train: TrainConfig) -> float:
    """A linear warm-up, a constant, then a linear decay. Steps count from 1, and none has a factor of zero."""
    decay_steps = train.steps - last_before_decay(train)
    return min(step / max(1, train.warmup_steps), 1.0, (train.steps - step + 1) / (decay_steps + 1))


def same_decay_until(step: int, one: TrainConfig, other: TrainConfig) -> bool:
    starts = last_before_decay(one), last_before_decay(other)
    return step <= min(starts) or (one.steps, starts[0]) == (other.steps, starts[1])
