"""The training loop."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rffm.config import Config
from rffm.data import Batches, open_data, with_paths
from rffm.errors import RecordingError, RffmError
from rffm.objectives import Task, build_task
from rffm.optim import build_step
from rffm.pretrain.display import Display
from rffm.pretrain.folder import RunFolder
from rffm.pretrain.schedule import learning_rate_factor
from rffm.pretrain.validation import Validation, validate
from rffm.runtime import Runtime


class Outcome(NamedTuple):
    task: Task
    checkpoint: Path
    validation: Validation | None


@contextlib.contextmanager
def _out_of_memory_named() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        advice = "lower train.micro_batch_tokens or data.batch_size, set model.recompute, or take a smaller model"
        raise RffmError(f"out of memory: {advice}") from error


@_out_of_memory_named()
def pretrain(
    config: Config, out: str | Path, data: Sequence[str | Path] | str | Path = (), quiet: bool = False
) -> Outcome:
    """Train on the files and folders of `data`, or else on generated signals, and keep the run in `out`."""
    config = with_paths(config, [data] if isinstance(data, str | Path) else data)  # so that the run records them
    training, held_out = open_data([], config)
    task, train = build_task(config), config.train
    step = build_step(task, config)
    peak_rates = [group["lr"] for group in step.optimizer.param_groups]
    folder, validation = RunFolder(Path(out), config), None
    torch.manual_seed(config.seed)  # for models and objectives that draw, as dropout does

    with Display(train.steps, quiet) as display, contextlib.ExitStack() as cleanup:
        cleanup.callback(folder.release_if_unused)
        display.say(_describe(config, task, step.runtime, training, held_out))
        batches = training.over(range(1, train.steps + 1), step.runtime.device)
        cleanup.callback(batches.close)
        tokens, seconds = 0, 0.0  # since the last row of metrics
        for number in range(1, train.steps + 1):
            started, last = time.perf_counter(), number == train.steps
            for group, peak in zip(step.optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * learning_rate_factor(number, train)
            try:
                batch = next(batches)
            except RecordingError:  # the weights are sound, so keep them
                if number > 1:
                    display.say(f"saved {folder.save(number - 1, task, step.optimizer)}")
                raise
            result = step(batch)
            tokens, seconds = tokens + batch.valid_tokens, seconds + time.perf_counter() - started
            display.trained(number, result.loss, tokens / seconds)

            if number == 1 or last or number % train.log_every == 0:
                rate = step.optimizer.param_groups[0]["lr"]
                folder.log(
                    step=number, **result._asdict(), learning_rate=rate, tokens_per_second=round(tokens / seconds)
                )
                tokens, seconds = 0, 0.0
            if last or number % train.checkpoint_every == 0:
                checkpoint = folder.save(number, task, step.optimizer)
                display.say(f"step {number}/{train.steps}  saved {checkpoint}")
            if held_out and (last or number % train.validate_every == 0):
                validation = validate(task, step, held_out, train.validation_batches)
                folder.log(step=number, **validation._asdict())
                display.say(f"step {number}/{train.steps}  {validation}")
    return Outcome(task, checkpoint, validation)


def _describe(config: Config, task: Task, runtime: Runtime, training: Batches, held_out: Batches | None) -> str:
    lines = {
        "model": f"{config.model.name}, {sum(parameter.numel() for parameter in task.parameters()):,} parameters",
        **runtime.describe(),
        "training": training.source,
        "validation": held_out.source if held_out else "none: the share is 0, or the recordings are too short",
    }
    return "\n".join(f"{name:<11} {text}" for name, text in lines.items())
