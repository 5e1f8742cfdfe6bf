"""What a receiver's DC offset costs a classifier, and what removing it costs: python -m bench.dc --help."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from bench.harness import CPU, save
from rffm import apply
from rffm.config.impairments import CHANNEL
from rffm.data import Dataset, Encoder, generate_dataset
from rffm.nn.eval import evaluate
from rffm.recordings import find_recordings
from rffm.signals import RADIOML_2016

WINDOW = 1024
FULL_SCALE_DC = 0.05 + 0.05j
Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # of one recording's windows, (N, WINDOW) complex


def _weak_dc(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return x + math.sqrt(np.mean(np.abs(x) ** 2) / 10) * np.exp(2j * np.pi * generator.random())


def _moved(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return x * np.exp(2j * np.pi * generator.random() * np.arange(WINDOW))


def _at_zero(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Tunes each window's strongest spectral line to 0 Hz."""
    line = np.abs(np.fft.fft(x, 8 * WINDOW)).argmax(1, keepdims=True) / (8 * WINDOW)
    return x * np.exp(-2j * np.pi * line * np.arange(WINDOW))


CHANGES: dict[str, Change] = {
    "as recorded": lambda x, _: x,
    "DC 10 dB down": _weak_dc,
    "DC at 0.05": lambda x, _: x + FULL_SCALE_DC,
    "moved": _moved,
    "moved, DC 10 dB down": lambda x, generator: _weak_dc(_moved(x, generator), generator),
    "moved, DC at 0.05": lambda x, generator: _moved(x, generator) + FULL_SCALE_DC,
    "carrier at 0 Hz": _at_zero,
}
AT_ZERO = CHANNEL.model_copy(update={"carrier_offset": None})
GENERATED = {
    "modulations": (RADIOML_2016, WINDOW, CHANNEL),
    "modulations at 0 Hz": (RADIOML_2016, WINDOW, AT_ZERO),
    "128 samples": (RADIOML_2016, 128, CHANNEL),
    "128 samples at 0 Hz": (RADIOML_2016, 128, AT_ZERO),
    "128 samples at 0 Hz, no carriers": (("BPSK", "QPSK", "8PSK", "16QAM", "PAM4", "GFSK"), 128, AT_ZERO),
}


def devices(folder: Path, testing: bool, change: Change) -> Dataset:
    """Return every window of each class's recordings, of which every fourth is for testing."""
    generator, windows, labels = np.random.default_rng(testing), [], []
    for path in sorted(x for x in folder.iterdir() if x.is_dir()):
        for number, recording in enumerate(find_recordings(path)):
            if (number % 4 == 3) == testing:
                windows.append(
                    change(recording.read(0, len(recording) // WINDOW * WINDOW).reshape(-1, WINDOW), generator)
                )
                labels += [path.name] * len(windows[-1])
    return Dataset.from_numpy(np.concatenate(windows).astype(np.complex64), Label=labels)


def main(
    folder: Annotated[Path, typer.Argument(metavar="DEVICES", help="A folder of recordings for each transmitter.")],
    starts: Annotated[list[str], typer.Argument(help="Pretraining runs to fine-tune, or cnn or cldnn.")],
    steps: Annotated[int, typer.Option(min=1, help="Of each training.")] = 1000,
    only: Annotated[list[str] | None, typer.Option(help="The training sets to keep, by name.")] = None,
    compare: Annotated[bool, typer.Option(help="Train with the DC offset left in too.")] = True,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results, or to add them to.")] = None,
) -> None:
    """Train with the default and with `data.remove_dc=false`, and print the test accuracies in percent."""
    tests = {name: devices(folder, True, change) for name, change in CHANGES.items()}
    encoder = Encoder(sorted(set(tests["moved"].df["Label"])), "Label")
    tasks = {
        "devices": ((devices(folder, False, CHANGES["as recorded"]), encoder), tests),
        "devices with DC": ((devices(folder, False, _weak_dc), encoder), tests),
    }
    for name, (classes, length, channel) in GENERATED.items():
        made = (generate_dataset(classes, (0, 10, 20), 100, length, seed, channel) for seed in (0, 1))
        tasks[name] = next(made), {"as generated": next(made)[0]}

    results = json.loads(out.read_text())["results"] if out and out.exists() else []
    for start in starts:
        train = apply.train_classifier if start in ("cnn", "cldnn") else apply.finetune
        for name in only or tasks:
            labelled, its_tests = tasks[name]
            for setting in "auto", "false":
                overrides = [f"train.steps={steps}", f"data.remove_dc={setting}", "data.validation_share=0"]
                classifier = train(start, labelled, None, overrides, quiet=True)  # type: ignore[arg-type]
                scores = {
                    key: round(100 * evaluate(classifier, x, labelled[1]).accuracy, 1) for key, x in its_tests.items()
                }
                row = {
                    "model": Path(start).name,
                    "steps": steps,
                    "training": name,
                    "remove_dc": classifier.card.remove_dc,
                }
                results.append(row | {"accuracy": scores})
                print(results[-1], flush=True)
                save(out, CPU, results)
                if not (compare and classifier.card.remove_dc):  # where the default leaves it in, both are the same
                    break


if __name__ == "__main__":
    typer.run(main)
