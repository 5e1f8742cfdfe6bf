"""The best learning rate at several widths, and the power law through them: python -m bench.learning_rates --help."""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import rffm
from bench.harness import CPU, save
from rffm.pretrain import pretrain

RATES = [1e-3, 2e-3, 4e-3, 8e-3, 16e-3]


def validation_loss(width: int, rate: float, steps: int) -> float:
    """Return that of a two-layer model with `small`'s optimizer."""
    model = {"layers": 2, "width": width, "query_heads": width // 32, "head_width": 32, "feed_forward": 3 * width}
    settings = [f"model.{key}={value}" for key, value in model.items()]
    settings += [f"optimizer.learning_rate={rate}", "optimizer.betas=[0.9, 0.95]", "data.patches=32"]
    settings += [f"train.steps={steps}", f"train.warmup_steps={steps // 10}", "train.tensorboard=false"]
    with tempfile.TemporaryDirectory() as run:
        return pretrain(rffm.load_config("mini", settings), run, quiet=True).validation.validation_loss


def best_rate(losses: list[float]) -> float:
    """Return the lowest point of a parabola, in the logarithm of the rate, through the best three."""
    middle = int(np.clip(np.argmin(losses), 1, len(RATES) - 2))
    a, b, _ = np.polyfit(np.log(RATES[middle - 1 : middle + 2]), losses[middle - 1 : middle + 2], 2)
    return float(np.exp(-b / (2 * a)))


def main(
    widths: Annotated[list[int] | None, typer.Option("--width", help="By default 32, 64 and 128.")] = None,
    steps: int = 200,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Sweep the learning rate of next-patch prediction on generated signals."""
    rows = []
    for width in widths or [32, 64, 128]:
        losses = [validation_loss(width, rate, steps) for rate in RATES]
        rows.append({"width": width, "steps": steps, "rates": RATES, "losses": losses, "best": best_rate(losses)})
        print(f"width {width}: best {rows[-1]['best']:.1e}, of", *(f"{loss:.4f}" for loss in losses), flush=True)
        save(out, CPU, rows)
    power, _ = np.polyfit(*np.log([(row["width"], row["best"]) for row in rows]).T, 1)
    print(f"the best learning rate goes as width^{power:.2f}")


if __name__ == "__main__":
    typer.run(main)
