"""The throughput of whole jobs, with their data loading and bookkeeping: python -m bench.jobs --help."""

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer

import rffm
from bench.harness import save
from rffm import apply
from rffm.batch import PatchBatch
from rffm.checkpoint import Checkpoint, write_stored
from rffm.pretrain import pretrain
from rffm.pretrain.trainer import Trainer
from rffm.runtime import device_of

CLASSES, FILES, SAMPLES = 4, 8, 1 << 17  # in all, 262,144 patches of 16 samples
WARM_UP = 0.1  # of the steps


class Jobs:
    """The jobs that a user runs, on one model. They keep their files in `folder`."""

    def __init__(
        self, folder: Path, preset: str, overrides: Sequence[str], steps: int, data: Path | None = None
    ) -> None:
        self.folder, self.steps = folder, steps
        self.config = rffm.load_config(preset, [f"train.steps={steps}", "train.warmup_steps=0", *overrides])
        self.data = data or write_recordings(folder / "recordings")

    def generated(self) -> None:
        pretrain(self.config, tempfile.mkdtemp(dir=self.folder), quiet=True)

    def recordings(self) -> None:
        pretrain(self.config, tempfile.mkdtemp(dir=self.folder), self.data, quiet=True)

    def finetune(self) -> apply.Classifier:
        machine = [f"{key}={getattr(self.config, key)}" for key in ("device", "precision", "backend", "compile")]
        return apply.finetune(self.checkpoint, self.data, overrides=[f"train.steps={self.steps}", *machine], quiet=True)

    @functools.cached_property
    def checkpoint(self) -> Path:
        """Untrained weights, which take as long to run as any."""
        task = rffm.build_task(self.config.model_copy(update={"device": "cpu", "backend": "auto"}))
        optimizer = rffm.OPTIMIZERS[self.config.optimizer.name](task.parameters(), self.config)
        header, tensors = Checkpoint.of(0, task, optimizer, self.config)
        write_stored(path := self.folder / "untrained.safetensors", tensors, header)
        return path


def write_recordings(folder: Path) -> Path:
    """Write class folders of cu8 files, each file a noisy carrier that is keyed at its class's rate."""
    generator, sample = np.random.default_rng(0), np.arange(SAMPLES)
    for label in range(CLASSES):
        (folder / f"class-{label}").mkdir(parents=True)
        for number in range(FILES):
            symbols = generator.choice([-1, 1], SAMPLES)[sample // (4 << label)]
            signal = 40 * symbols * np.exp(2j * np.pi * generator.uniform(-0.1, 0.1) * sample)
            elements = 127.5 + signal.view(np.float64) + generator.normal(0, 4, 2 * SAMPLES)
            elements.astype(np.uint8).tofile(folder / f"class-{label}" / f"{number}_433.92M_250k.cu8")
    return folder


def time_training(job: Callable[[], object], patch_size: int) -> dict[str, float]:
    """Time the steps as the loop reads their results. Compiling a later token-count bucket is in the mean rate."""
    times, tokens, collect = [], [], Trainer.collect

    def timed(trainer: Trainer) -> rffm.StepResult:
        result, batch = collect(trainer), trainer.batch
        times.append(time.perf_counter())
        tokens.append(batch.valid_tokens if isinstance(batch, PatchBatch) else batch.valid_samples // patch_size)
        return result

    started = time.perf_counter()
    with mock.patch.object(Trainer, "collect", timed):
        job()
    warm = int(WARM_UP * len(times))
    seconds, counts = np.diff(times)[warm:], np.array(tokens[warm + 1 :])
    return {
        "tokens_per_second": counts.sum() / seconds.sum(),
        "median_tokens_per_second": np.median(counts / seconds),
        "seconds_to_first_step": times[0] - started,
        "seconds_after_last_step": time.perf_counter() - times[-1],
    }


def time_embedding(jobs: Jobs) -> dict[str, float]:
    """Time several passes over the recordings, after one that autotunes."""
    started, embedder, seconds = (
        time.perf_counter(),
        apply.load_embedder(jobs.checkpoint, device=jobs.config.device),
        [],
    )
    for _ in range(4):
        vectors, _ = apply.embed(embedder, jobs.data)
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    tokens = len(vectors) * jobs.config.data.patches
    return {"tokens_per_second": tokens / np.median(seconds[1:]), "seconds_of_first_pass": seconds[0]}


TIMERS: dict[str, Callable[[Jobs], dict[str, float]]] = {
    "recordings": lambda jobs: time_training(jobs.recordings, jobs.config.model.patch_size),
    "generated": lambda jobs: time_training(jobs.generated, jobs.config.model.patch_size),
    "finetune": lambda jobs: time_training(jobs.finetune, jobs.config.model.patch_size),
    "embed": time_embedding,
}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(TIMERS)}; by default all.")] = None,
    preset: str = "small",
    steps: Annotated[int, typer.Option(min=2)] = 200,
    data: Annotated[Path | None, typer.Option(help="Class folders of recordings. By default it writes some.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time pretraining on recordings and on generated signals, fine-tuning and embedding."""
    if unknown := set(names or []) - TIMERS.keys():
        raise typer.BadParameter(f"no such job: {', '.join(unknown)}")
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), preset, overrides or [], steps, data)
        for name in names or TIMERS:
            results[name] = TIMERS[name](jobs)
            print(f"{name}:", ", ".join(f"{key} {value:,.1f}" for key, value in results[name].items()), flush=True)
            save(out, device_of(jobs.config), results)


if __name__ == "__main__":
    typer.run(main)
