"""What CNN and CLDNN learn of generated signals, against SNR: python -m bench.accuracy --help."""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from bench.harness import CPU, save
from rffm.data import Dataset, generate_dataset
from rffm.nn.eval import evaluate
from rffm.nn.layers import PowerNormalization
from rffm.nn.model import build_model
from rffm.nn.train import PrintingTrainingListener, build_trainer
from rffm.report.classifier import draw_accuracy

SAMPLES, SNRS = 128, range(-20, 20, 2)
LOW_SNR, HIGH_SNR = -4, 10  # examples below the first are nearly all noise, and are only tested on
EPOCHS = {"CNN": 1, "CLDNN": 2}  # which take about the same time


def main(
    count: Annotated[int, typer.Option(min=14, help="Examples of each of 11 classes at each SNR.")] = 700,
    longer: Annotated[int, typer.Option(min=1, help="Multiplies the epochs.")] = 1,
    out: Annotated[Path, typer.Option(help="A JSON file for the results.")] = Path("bench/results/accuracy.json"),
    picture: Annotated[Path, typer.Option(help="A PNG file for the curves.")] = Path("docs/pictures/accuracy.png"),
) -> None:
    """Train both models on the CPU with the standard strategy, and test them on examples that were held out."""
    data, le = generate_dataset(snrs=SNRS, count=count, length=SAMPLES, seed=0)
    x = PowerNormalization()(data.signals(slice(None)))  # CLDNN does not do that for itself
    data = Dataset.from_numpy(x[:, 0].numpy(), Modulation=data.df["Modulation"], SNR=data.df["SNR"])
    rest, test = data.split(1 / 14, ["Modulation", "SNR"], seed=0)
    training, validation = rest.split(0.02, ["Modulation", "SNR"], rest.df["SNR"] >= LOW_SNR, seed=0)
    print(f"{len(training):,} examples to train on, {len(validation):,} to validate and {len(test):,} to test")

    results, curves = {}, {}
    for name, epochs in EPOCHS.items():
        torch.manual_seed(0)
        model = build_model(name, SAMPLES, len(le))
        trainer = build_trainer("standard", max_epochs=longer * epochs, batch_size=64, gpu=False, seed=0)
        trainer.register_listener(PrintingTrainingListener())
        start = time.process_time()
        trainer(model, training, validation, le)
        seconds, result = time.process_time() - start, evaluate(model, test, le)
        by_snr, high = result.by("SNR")["accuracy"], evaluate(model, test, le, mask=test.df["SNR"] >= HIGH_SNR)
        print(f"{name}: {result.accuracy:.1%} in all, and {high.accuracy:.1%} from {HIGH_SNR} dB up")
        curves[name] = by_snr.index.tolist(), by_snr.tolist()
        results[name] = {
            "epochs": longer * epochs,
            "training_examples": len(training),
            "test_examples": len(test),
            "processor_seconds": round(seconds),
            "accuracy": round(result.accuracy, 4),
            "accuracy_at_high_snr": round(high.accuracy, 4),
            "by_snr": by_snr.round(4).to_dict(),
            "by_class_at_high_snr": high.by("Modulation")["accuracy"].round(4).to_dict(),
        }
    save(out, CPU, results)
    draw_accuracy(curves, "SNR", picture)


if __name__ == "__main__":
    typer.run(main)
