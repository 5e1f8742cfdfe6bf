"""Signal generation beside TorchSig's, timed in turn on the same cores: python -m bench.signals --help."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer

from bench.harness import CPU, in_turn, save
from rffm.config.impairments import CHANNEL, Impairments
from rffm.signals import MODULATIONS, generate

# The classes that both have: ours, and TorchSig's name for it. Its ASK is bipolar, like our PAM.
CLASSES = {
    **{name: name.lower() for name in ("OOK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "16QAM", "64QAM", "256QAM")},
    **{name: name.lower() for name in ("2FSK", "4FSK", "8FSK", "4GFSK", "8GFSK", "4MSK", "8MSK", "4GMSK", "8GMSK")},
    **{"PAM4": "4ask", "32QAM": "32qam_cross", "128QAM": "128qam_cross", "GFSK": "2gfsk", "MSK": "2msk"},
    **{"GMSK": "2gmsk", "AM-DSB-WC": "am-dsb", "AM-DSB-SC": "am-dsb-sc", "AM-SSB-SC": "am-usb", "FM": "fm-data"},
    **{"OFDM-64": "ofdm-64", "OFDM-256": "ofdm-256", "LFM": "lfm-radar", "CSS": "chirpss"},
}
# Its dataset always adds a noise floor. Its modulators alone do not, and are the closer match to no impairments.
BASELINES = ("torchsig modulators", "torchsig dataset")
SMALL_BATCH = (32, 1024)  # that of `mini`


@functools.cache
def _baseline_sources(samples: int) -> dict[str, Callable]:
    from torchsig.datasets.datasets import TorchSigIterableDataset  # type: ignore[import-not-found]
    from torchsig.utils.defaults import TorchSigDefaults  # type: ignore[import-not-found]

    lengths = ("num_iq_samples_dataset", "signal_duration_in_samples_min", "signal_duration_in_samples_max")
    metadata = TorchSigDefaults().default_dataset_metadata | dict.fromkeys(lengths, samples)
    metadata |= {"fft_size": 64, "fft_stride": 64}
    dataset = TorchSigIterableDataset(list(CLASSES.values()), metadata=metadata, seed=os.getpid())
    modulators = itertools.cycle(dataset.signal_generators)
    return dict(zip(BASELINES, (lambda: next(modulators)(), lambda: next(dataset)), strict=True))


def _baseline_work(name: str, rows: int, samples: int) -> None:
    """In a worker. The samples stay there, so TorchSig pays nothing for moving them."""
    for _ in range(rows):
        if (made := len(_baseline_sources(samples)[name]().data)) != samples:
            raise RuntimeError(f"{name} made {made} samples, not {samples}")


def _baseline(pool: Executor, name: str, rows: int, samples: int) -> None:
    """In pieces of one example a class, so that no worker idles while another has many left."""
    pieces = [min(len(CLASSES), rows - first) for first in range(0, rows, len(CLASSES))]
    list(pool.map(functools.partial(_baseline_work, name, samples=samples), pieces))


def _ours(rows: int, samples: int, modulations: tuple[str, ...], impairments: Impairments) -> Callable[[], object]:
    firsts = itertools.count(step=rows)
    return lambda: generate(torch.arange(rows) + next(firsts), samples, modulations, impairments)


def main(
    rows: Annotated[int, typer.Option(min=1, help="Examples in a batch.")] = 512,
    samples: Annotated[int, typer.Option(min=1, help="Samples in an example.")] = 4096,
    seconds: Annotated[float, typer.Option(help="Of timing.")] = 30,
    baseline: Annotated[bool, typer.Option(help="Time TorchSig too, in a process for each of torch's threads.")] = True,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time generation with and without impairments, and print the ratios to TorchSig's fastest way without any."""
    if baseline and not importlib.util.find_spec("torchsig"):
        raise typer.BadParameter("TorchSig is not installed: see docs/signals.md, or pass --no-baseline")
    workers = torch.get_num_threads()
    calls = {
        "rffm": _ours(rows, samples, tuple(CLASSES), Impairments()),
        "rffm impaired": _ours(rows, samples, tuple(CLASSES), CHANNEL),
    }
    with contextlib.ExitStack() as stack:
        if baseline:
            os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")  # for the workers, which have a core each
            pool = stack.enter_context(ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")))
            calls |= {name: functools.partial(_baseline, pool, name, rows, samples) for name in BASELINES}
        for call in [*calls.values()] * 3:  # imports, compilation and filter design are not timed
            call()
        times = in_turn(calls, seconds)
    rates = {name: statistics.quantiles(rows * samples / t for t in spent) for name, spent in times.items()}
    fastest = max((rates[name][1] for name in BASELINES if name in rates), default=None)
    print(f"{rows} x {samples:,} samples, {len(CLASSES)} classes, {workers} threads or processes")
    for name, (low, median, high) in rates.items():
        ratio = f"{median / fastest:6.1f}x" if fastest else ""
        print(f"{name:<21}{median / 1e6:7.2f} M samples/s (quartiles {low / 1e6:.2f} and {high / 1e6:.2f}) {ratio}")

    small = statistics.quantiles(in_turn({"": _ours(*SMALL_BATCH, MODULATIONS, CHANNEL)}, seconds / 10)[""])
    print(f"{SMALL_BATCH[0]} x {SMALL_BATCH[1]:,} samples, every class, impaired: {small[1] * 1e3:.2f} ms")
    version = importlib.metadata.version("torchsig") if baseline else None
    sizes = {"rows": rows, "samples": samples, "torchsig": version}
    save(out, CPU, sizes | {"samples_per_second": rates, "small_batch_seconds": small})


if __name__ == "__main__":
    typer.run(main)
