"""The Python calls at three sizes, beside what a user would write: python -m bench.calls --help."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer

import rffm
from bench.harness import CPU, in_turn, save
from rffm.checkpoint import Checkpoint, write_stored
from rffm.data import Dataset, DatasetBuilder, Encoder, open_data
from rffm.files import sync
from rffm.nn import F
from rffm.pretrain.ranks import join_ranks
from rffm.pretrain.trainer import Trainer
from rffm.pretrain.validation import Validator

Pairs = Iterator[tuple[str, Callable[[], object], Callable[[], object]]]  # a name, our call and the peer's
SAMPLES = 200  # in an example


def stored(preset: str, folder: Path) -> Pairs:
    """The peer is `torch.save` with a sync, and `torch.load`. Neither has a checksum."""
    config = rffm.load_config(preset, ["data.batch_size=2", "data.patches=8"])
    step, ours, theirs = rffm.build_step(rffm.build_task(config), config), folder / "ours", folder / "theirs"
    step(open_data([], config)[0].at(1, CPU))

    def write() -> None:
        header, tensors = Checkpoint.of(1, step.task, step.optimizer, config)
        write_stored(ours, tensors, header)

    def pickle() -> None:
        torch.save({"task": step.task.state_dict(), "optimizer": step.optimizer.state_dict()}, theirs)
        sync(theirs)

    yield "save: step's wait", lambda: Checkpoint.of(1, step.task, step.optimizer, config), pickle
    yield "save: all of it", write, pickle
    yield (
        "load_pretrained",
        lambda: rffm.load_pretrained(ours),
        lambda: rffm.build_task(config).load_state_dict(torch.load(theirs, mmap=True)["task"]),
    )


def validation(preset: str, _: Path) -> Pairs:
    """The floor is our own forward pass, on batches that are ready."""
    config = rffm.load_config(preset, ["data.batch_size=12", "train.validation_batches=2"])
    trainer, (training, held_out) = Trainer(config, join_ranks()), open_data([], config)
    batches = [held_out.at(number, CPU) for number in range(2)]
    yield "validation", Validator(trainer, training, held_out), torch.no_grad()(lambda: [*map(trainer.task, batches)])


def samples(count: int, folder: Path) -> Pairs:
    x, y = torch.randn(2, count, 1, 2, SAMPLES)
    yield "energy", lambda: F.energy(x), lambda: x.square().sum(2).mean(2)
    yield "evm", lambda: F.evm(x, y), lambda: (x - y).square().sum(2, keepdim=True).sqrt()
    yield "psd", lambda: F.psd(x), lambda: torch.fft.fft(torch.complex(x[:, :, 0], x[:, :, 1])).abs().square()

    (1000 * x).short().numpy().tofile(path := folder / "a.cs16")
    yield (
        "open and read",
        lambda: rffm.open_recording(path).read(0, count * SAMPLES),
        lambda: (np.fromfile(path, "<i2") / np.float32(32768)).view(np.complex64),
    )

    def scale() -> torch.Tensor:
        """It leaves the carrier in."""
        patches = torch.view_as_real(windows).view(count, -1, 16)
        return patches * (patches.square().mean(2).cumsum(1) / torch.arange(1, patches.shape[1] + 1)).rsqrt()[..., None]

    windows = torch.complex(x[:, 0, 0], x[:, 0, 1])
    yield "prepare_batch", lambda: rffm.prepare_batch(windows, 8), scale


def datasets(count: int, _: Path) -> Pairs:
    """The peer is pandas."""
    x, labels = np.random.default_rng(0).random((count, 2, SAMPLES), np.float32), ["a", "b"] * (count // 2)
    data, le = Dataset.from_numpy(x, Label=labels), Encoder(["a", "b"], "Label")
    df = data.df

    def build() -> Dataset:
        builder = DatasetBuilder()
        for iq, label in zip(x, labels, strict=True):
            builder.add(iq, Label=label)
        return builder.build()

    def split() -> tuple[pd.DataFrame, pd.DataFrame]:
        part = df.groupby("Label").sample(frac=0.3)
        return df.drop(part.index).sample(frac=1), part.sample(frac=1)

    yield (
        "DatasetBuilder",
        build,
        lambda: pd.DataFrame([{"I": i.copy(), "Q": q.copy(), "Label": y} for (i, q), y in zip(x, labels, strict=True)]),
    )
    yield "split", lambda: data.split(0.3, "Label"), split
    yield (
        "as_numpy",
        lambda: data.as_numpy(le),
        lambda: (np.stack([np.stack(df["I"]), np.stack(df["Q"])], 1), df["Label"].map({"a": 0, "b": 1}).to_numpy()),
    )


COUNTS = 30, 10_000, 100_000
GROUPS = {stored: ("mini", "small"), validation: ("mini", "small"), samples: COUNTS, datasets: COUNTS}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(group.__name__ for group in GROUPS))] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each call and size.")] = 1,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Print each call's median time and its peer's, and how many times faster ours is."""
    results = []
    for group in (group for group in GROUPS if group.__name__ in (names or [group.__name__])):
        with tempfile.TemporaryDirectory() as folder:
            pairs = (zip(itertools.repeat(size), group(size, Path(folder))) for size in GROUPS[group])
            for size, (name, ours, peer) in itertools.chain.from_iterable(pairs):
                in_turn(calls := {"rffm": ours, "peer": peer}, 0, rounds=1)
                ours, peer = map(statistics.median, in_turn(calls, seconds).values())
                print(
                    f"{name:<20}{size:>7}{peer / ours:7.2f}x  {1e3 * ours:9.3f} ms beside {1e3 * peer:9.3f}", flush=True
                )
                results.append({"call": name, "size": size, "seconds": {"rffm": ours, "peer": peer}})
    save(out, CPU, results)


if __name__ == "__main__":
    typer.run(main)
