"""Random windows from files to finished batches, beside a loader on `sigmf`: python -m bench.loading --help."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import sigmf
import torch
import typer

import rffm
from bench.harness import CPU, in_turn, save
from rffm.data import open_data

COMPONENTS = {"ci16_le": "<i2", "cu8": "u1", "cf32_le": "<f4"}
BURST_PERIOD = 1 << 18


def write_corpus(folder: Path, datatype: str, files: int, samples: int, busy: float = 1) -> list[Path]:
    data = np.random.default_rng(0).integers(0, 200, 2 * samples).astype(COMPONENTS[datatype])
    data.reshape(-1, min(len(data), BURST_PERIOD))[:, round(busy * BURST_PERIOD) :] //= 10
    metadata = {"global": {"core:datatype": datatype, "core:version": "1.2.0"}, "captures": [{"core:sample_start": 0}]}
    for number in range(files):
        np.roll(data, 2 * number).tofile(folder / f"{number}.sigmf-data")
        (folder / f"{number}.sigmf-meta").write_text(json.dumps(metadata | {"annotations": []}))
    return sorted(folder.glob("*.sigmf-meta"))


def private_megabytes() -> float:
    """Linux only. Mapped pages of files are left out: they are the system's cache, which it takes back at need."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024 / 1e6


def throughput(datatype: str, files: int, config: rffm.Config, seconds: float) -> dict[str, list[float]]:
    """Quartiles of samples a second, over 64 M cached samples."""
    window, size, length = config.data.patches * config.model.patch_size, config.data.batch_size, (1 << 26) // files
    with tempfile.TemporaryDirectory() as folder:
        baselines = [
            sigmf.fromfile(path, skip_checksum=True) for path in write_corpus(Path(folder), datatype, files, length)
        ]
        batches, generator = open_data([folder], config)[0].over(itertools.count()), np.random.default_rng(0)

        def slicing() -> list[np.ndarray]:
            places = generator.integers(0, (files, length - window), (size, 2)).tolist()
            return [baselines[file][start : start + window] for file, start in places]

        def loader() -> torch.Tensor:
            """It scales as we do, and leaves the carrier in."""
            patches = torch.view_as_real(torch.from_numpy(np.stack(slicing()))).view(size, config.data.patches, -1)
            power = patches.square().mean(2).cumsum(1) / torch.arange(1, config.data.patches + 1)
            return patches.mul_(power.rsqrt()[..., None])

        # Many batches a turn, so that what is read ahead during a baseline's turn hardly counts.
        calls = {
            "rffm": lambda: [len(next(batches)) for _ in range(100)],
            "loader": lambda: [len(loader()) for _ in range(100)],
            "slicing": lambda: [len(slicing()) for _ in range(100)],
        }
        in_turn(calls, 0, rounds=1)
        times = in_turn(calls, seconds)
        batches.close()
    return {name: statistics.quantiles(100 * size * window / t for t in spent) for name, spent in times.items()}


def scale(files: int, samples: int, busy: float = 1, sparse_bytes: int = 0) -> dict[str, float]:
    """Seconds to open a corpus, then its speed, and the memory that it and 200 batches from it leave behind."""
    config = rffm.load_config("small", ["data.skip=nothing"] if sparse_bytes else [])  # its hole is constant
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), "ci16_le", files, samples, busy)
        if sparse_bytes:
            with Path(folder, "0.sigmf-data").open("ab") as file:
                file.truncate(sparse_bytes)
        before, started = private_megabytes(), time.perf_counter()
        training, opened = open_data([folder], config)[0], time.perf_counter()
        samples = sum(batch.patches.numel() // 2 for batch in training.over(range(200)))
        rate = samples / (time.perf_counter() - opened)
        return {
            "seconds_to_open": opened - started,
            "samples_per_second": rate,
            "megabytes": private_megabytes() - before,
        }


def main(
    seconds: Annotated[float, typer.Option(help="Of timing, for each case.")] = 5,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time the batches of `small` (256 windows of 4,096 samples) and of `mini`, and then open large corpora."""
    results: dict[str, Any] = {}
    for preset, datatype, files in [
        ("small", "ci16_le", 16),
        ("small", "cu8", 16),
        ("small", "cf32_le", 16),
        ("small", "ci16_le", 512),
        ("mini", "ci16_le", 16),
    ]:
        name = f"{preset}, {files} {datatype} files"
        results[name] = rates = throughput(datatype, files, rffm.load_config(preset), seconds)
        medians = ", ".join(f"{who} {quartiles[1] / 1e6:.0f}" for who, quartiles in rates.items())
        print(f"{name:<28}{rates['rffm'][1] / rates['loader'][1]:5.2f}x  M samples/s: {medians}", flush=True)
    for name, corpus in {
        "one sparse 100 GB file": (1, 1 << 13, 1, 10**11),
        "10,000 files": (10_000, 1 << 13),
        "bursts in 17 M samples": (16, 1 << 20, 0.1),
        "bursts in 67 M samples": (16, 1 << 22, 0.1),
    }.items():
        results[name] = scale(*corpus)
        print(f"{name:<28}", ", ".join(f"{key} {value:.3g}" for key, value in results[name].items()), flush=True)
    save(out, CPU, results)


if __name__ == "__main__":
    typer.run(main)
