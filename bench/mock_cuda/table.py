"""The counts that docs/gpu.md gives: python -m bench.mock_cuda -m bench.mock_cuda.table --help."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

from bench.harness import save
from bench.jobs import Jobs
from bench.mock_cuda.counts import Counts, Trace
from rffm import apply
from rffm.data import open_data
from rffm.pretrain.ranks import Ranks
from rffm.pretrain.trainer import Trainer, Validator

Row = dict[str, Any]


class FirstOfEight(Ranks):
    """Rank 0, whose exchanges with the other seven cost nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.size = 8

    def _exchange(self, value: Any, error: BaseException | None) -> list[Any]:
        return [value] * self.size

    def add_up(self, tensor: torch.Tensor) -> None:
        pass

    def from_first(self, checkpoint: Any) -> Any:
        return checkpoint


def row(counts: Counts) -> Row:
    return {name: round(value, 1) for name, value in counts._asdict().items()}


@contextlib.contextmanager
def last_call(owner: type, method: str) -> Iterator[Row]:
    """Yield a row that is filled with the counts of the method's last call."""
    found, original = Row(), getattr(owner, method)

    def counted(*args: Any, **kwargs: Any) -> Any:
        start, result = Counts.now(), original(*args, **kwargs)
        found.update(row(Counts.now().since(start)))
        return result

    with mock.patch.object(owner, method, counted):
        yield found


def training_row(job: Callable[[], object]) -> Row:
    """Return the job's median step, with its graphs, violations and peak memory."""
    torch.compiler.reset()  # which frees the last job's graphs
    gc.collect()
    torch.cuda.empty_cache()
    with Trace() as trace:
        job()
    whole = {"graphs": trace.total.graphs, "violations": trace.total.violations}
    return row(trace.median_step) | whole | {"reserved_gb": round(trace.peak_reserved / 1e9, 2)}


def warm_row(call: Callable[[], object]) -> Row:
    """Return the counts of a second call, since the first may compile and autotune."""
    call()
    with Trace() as trace:
        call()
    return row(trace.total)


def rows(jobs: Jobs) -> Iterator[tuple[str, Row]]:
    for name, job, paths in ("recorded", jobs.recordings, [jobs.data]), ("generated", jobs.generated, []):
        with last_call(Validator, "__call__") as validation, last_call(Trainer, "snapshot") as checkpoint:
            step = training_row(job)
        yield f"step on {name} batches", step
        yield f"{name} batch", warm_row(functools.partial(open_data(paths, jobs.config)[0].at, 1, "cuda:0"))
        yield f"validation on {name} batches", validation
    yield "checkpoint", checkpoint
    with mock.patch("rffm.pretrain.run.join_ranks", FirstOfEight):
        step = training_row(jobs.recordings)
    yield "step of one rank of eight", step

    classifiers = []
    yield "finetune step", training_row(lambda: classifiers.append(jobs.finetune()))
    classifier = classifiers[0]
    embedder = apply.load_embedder(jobs.checkpoint)
    yield "embed", warm_row(lambda: apply.embed(embedder, jobs.data))
    yield "predict", warm_row(lambda: apply.predict(classifier, jobs.data))
    classifier.trained_on = classifier.trained_on[:0]  # or it would leave out the recordings that it was trained on
    yield "evaluate", warm_row(lambda: apply.assess(classifier, jobs.data))


def main(
    preset: str = "small",
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Count a step, a batch, a validation, a checkpoint, and inference on 262,144 patches of 16 samples."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, found in rows(Jobs(Path(folder), preset, ["train.validate_every=30", *(overrides or [])], 60)):
            results[name] = found
            print(f"{name}:", ", ".join(f"{key} {value:,}" for key, value in found.items() if value), flush=True)
    save(out, torch.device("cuda"), results)


if __name__ == "__main__":
    typer.run(main)
