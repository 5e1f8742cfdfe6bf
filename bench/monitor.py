"""Whether a monitor keeps up with a pipe of cu8 samples, how late its lines come, and whether its memory stays flat.

    python -m bench.monitor MODEL

MODEL is a classifier of transmissions at 250 kS/s, such as the tutorial's. A load under 1 keeps up.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np

from bench.harness import save
from rffm import apply
from rffm.signals.devices import DEVICES, as_cu8, transmission

PIPE_BYTES = 1 << 16
LOOP_SECONDS = 1.0


class Receiver:
    """A pipe that repeats a second of samples, in which each band is busy for a fraction of the time."""

    def __init__(self, rate: float, seconds: float, busy: float, bands: list[float]) -> None:
        random, size = np.random.default_rng(0), int(LOOP_SECONDS * rate)
        samples = random.standard_normal(2 * size, np.float32).view(np.complex64) * (rate / 250e3 / 2) ** 0.5
        on = np.zeros(size, bool)
        for number, hertz in enumerate(bands):
            start = number * int(0.03 * rate)
            while start + len(packet := transmission(random.choice([*DEVICES]), rate, random)) < size:
                samples[start : start + len(packet)] += (
                    8 * packet * np.exp(2j * np.pi * hertz / rate * np.arange(len(packet)))
                )
                on[start : start + len(packet)] = True
                start += int(len(packet) / busy)
        self.busy, self.left, self.at = float(on.mean()), 2 * int(seconds * rate), 0
        self.data = as_cu8(samples / np.abs(samples).max()).tobytes()

    def read(self, size: int) -> bytes:
        data = self.data[self.at : self.at + min(size, PIPE_BYTES, self.left)]
        self.at, self.left = (self.at + len(data)) % len(self.data), self.left - len(data)
        self.last_read = time.perf_counter()
        return data


def measure(classifier: apply.Classifier, rate: float, seconds: float, busy: float, bands: list[float]) -> dict:
    receiver, monitor, delays, peaks = Receiver(rate, seconds, busy, bands), apply.Monitor(classifier, rate), [], []
    wall, processor = time.perf_counter(), time.process_time()
    for event in monitor.follow(receiver, "cu8"):
        delays.append((monitor.count - event.end) / rate + time.perf_counter() - receiver.last_read)
        peaks.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6)
    return {
        "sample_rate": rate,
        "seconds": seconds,
        "busy": receiver.busy,
        "transmissions": len(delays),
        "load": (time.perf_counter() - wall) / seconds,
        "processor_load": (time.process_time() - processor) / seconds,
        "longest_latency": max(delays),
        "megabytes_first_half": max(peaks[: len(peaks) // 2]),
        "megabytes_second_half": max(peaks[len(peaks) // 2 :]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=20, help="of each fast stream")
    parser.add_argument("--long", type=float, default=3600, help="seconds of the stream that shows memory")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    classifier, results = apply.load_classifier(arguments.model), {}
    for name, stream in {
        "long": (250e3, arguments.long, 0.05, [40e3]),
        "never silent": (2.4e6, arguments.seconds, 0.7, [-800e3, 100e3, 700e3]),
        "a tenth busy": (20e6, arguments.seconds, 0.1, [3e6]),
    }.items():
        results[name] = measure(classifier, *stream)
        print(name, json.dumps(results[name]), flush=True)
    save(arguments.out, classifier.device, results)


if __name__ == "__main__":
    main()
