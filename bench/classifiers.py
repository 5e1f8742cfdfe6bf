"""The classifiers' training and evaluation beside a plain PyTorch loop: python -m bench.classifiers --help."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer

from bench import classifier_baseline
from bench.harness import CPU, in_turn, save
from rffm.data import Dataset, Encoder
from rffm.nn.eval import compute_accuracy
from rffm.nn.model import build_model
from rffm.nn.train import StandardTrainingStrategy
from rffm_kernels import arena

CLASSES = 11
SHAPES = ["512x128", "512x1024", "32x1024"]


def runners(name: str, batch: int, samples: int, examples: int) -> dict[str, dict[str, Callable[[], object]]]:
    """One pass over the examples, for each job and side.

    Ours is the whole public call: it reads a `Dataset`, makes a new optimizer, validates, and keeps the best weights.
    The baseline has its tensors and its optimizer ready.
    """
    torch.manual_seed(0)
    x, y = torch.randn(examples, 1, 2, samples), torch.randint(CLASSES, (examples,))
    data, le = Dataset.from_numpy(x[:, 0].numpy(), Label=y.numpy()), Encoder(list(range(CLASSES)), "Label")
    model, baseline = build_model(name, samples, CLASSES), classifier_baseline.BASELINES[name](samples, CLASSES)
    baseline.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.outputs(x[:32]), baseline.eval()(x[:32]), rtol=0, atol=1e-4)
    trainer, validation = StandardTrainingStrategy(max_epochs=1, batch_size=batch, gpu=False), data.select([0])
    optimizer = torch.optim.Adam(baseline.parameters(), fused=True)
    return {
        "evaluate": {
            "rffm": lambda: compute_accuracy(model, data, le, batch),
            "baseline": lambda: classifier_baseline.accuracy(baseline, x, y, batch),
        },
        "train": {
            "rffm": lambda: trainer(model, data, validation, le),
            "baseline": lambda: classifier_baseline.train_epoch(baseline, optimizer, x, y, batch),
        },
    }


def main(
    shapes: Annotated[list[str] | None, typer.Argument(help=f"BATCHxSAMPLES. By default {' '.join(SHAPES)}.")] = None,
    models: Annotated[list[str] | None, typer.Option("--model", help="CNN or CLDNN. By default both.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes, after one to warm up.")] = 3,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Print the median examples a second of each side, in float32 on the CPU with 11 classes, and their ratio."""
    results = []
    for shape in shapes or SHAPES:
        batch, samples = map(int, shape.split("x"))
        examples = batch * min(max(2**18 // (batch * samples), 1), 32)
        for name in map(str.upper, models or classifier_baseline.BASELINES):
            for job, calls in runners(name, batch, samples, examples).items():
                if job == "train" and batch == 1:  # the baseline's BatchNorm refuses
                    continue
                times = in_turn(calls, seconds=0, rounds=1 + rounds)
                rates = {side: [examples / seconds for seconds in spent[1:]] for side, spent in times.items()}
                ours, theirs = (statistics.median(rates[side]) for side in ("rffm", "baseline"))
                print(
                    f"{name:<6}{shape:>10}  {job:<9}{ours / theirs:5.2f}x  rffm {ours:,.0f}, baseline {theirs:,.0f}",
                    flush=True,
                )
                row = {"model": name, "batch": batch, "samples": samples, "job": job, "ratio": ours / theirs}
                results.append(row | {"examples_per_second": rates})
                save(out, CPU, results)
            arena.release()


if __name__ == "__main__":
    typer.run(main)
