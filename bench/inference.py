"""`Classifier.outputs` beside onnxruntime and OpenVINO on our own export: python -m bench.inference

Every runtime gets torch's thread count. OpenVINO is left out unless it is installed (`pip install --no-deps openvino`
omits its telemetry), and also runs in bf16 where that is its default.
"""

import argparse
import importlib.util
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

import rffm
from bench.harness import CPU, save
from rffm.apply import Card, Classifier, export_onnx

WINDOW = 1024
BATCHES = {"mini": (1, 64), "small": (1, 16)}
Runtime = Callable[[np.ndarray], Any]


def classifier(preset: str) -> Classifier:
    """Return an untrained classifier whose logits depend on its backbone."""
    torch.manual_seed(0)
    card = Card(architecture=rffm.load_config(preset).model, input_samples=WINDOW, labels=(*range(11),), label_name="")
    model = Classifier(card).eval()
    for weight in model.head.parameters():
        torch.nn.init.normal_(weight)
    return model


def onnxruntime_on(path: Path) -> Runtime:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"iq": x})[0]


def runtimes(model: Classifier, folder: Path) -> dict[str, Runtime]:
    path, quantized = folder / "float32.onnx", folder / "int8.onnx"
    export_onnx(model, path)
    quantize_dynamic(path, quantized, op_types_to_quantize=["MatMul"])
    found = {"rffm": model.outputs, "onnxruntime": onnxruntime_on(path), "onnxruntime int8": onnxruntime_on(quantized)}
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        for precision in "f32", *["bf16"] * ("BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")):
            settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
            compiled = core.compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False})
            found[f"OpenVINO {precision}"] = lambda x, compiled=compiled: compiled(x)[0]
    return found


def measure(found: dict[str, Runtime], x: np.ndarray, seconds: float, clock: Callable[[], float]) -> dict[str, float]:
    """Return each runtime's median seconds a call. They take turns in bursts, as each one's idle threads spin on."""
    times: dict[str, list[float]] = {name: [] for name in found}
    for _ in range(rounds := 5):
        for name, run in found.items():
            time.sleep(0.05)
            run(x)
            deadline = clock() + seconds / rounds / len(found)
            while (start := clock()) < deadline:
                run(x)
                times[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(BATCHES), help="mini, small, or both")
    parser.add_argument("--seconds", type=float, default=6, help="for each batch size")
    parser.add_argument("--processor-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--out", type=Path)
    logging.disable(logging.WARNING)  # the quantizer's advice would land in the table
    options, results = parser.parse_args(), []
    clock = time.process_time if options.processor_time else time.perf_counter
    print(
        "| Model | Windows | Runtime | ms | M samples/s | rffm is faster by | Error of the logits |\n"
        + "|---" * 7
        + "|"
    )
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as folder:
            found = runtimes(classifier(preset), Path(folder))
        for windows in BATCHES[preset]:
            x = np.random.default_rng(0).standard_normal((windows, 1, 2, WINDOW), np.float32)
            times, expected = measure(found, x, options.seconds, clock), np.asarray(found["rffm"](x))
            for name, seconds in times.items():
                error = float(np.linalg.norm(np.asarray(found[name](x)) - expected) / np.linalg.norm(expected))
                results.append(
                    {"model": preset, "windows": windows, "runtime": name, "seconds": seconds, "error": error}
                )
                figures = (
                    f"{1e3 * seconds:.2f} | {windows * WINDOW / seconds / 1e6:.3g} | {seconds / times['rffm']:.2f}x"
                )
                print(f"| `{preset}` | {windows} | {name} | {figures} | {error:.0e} |", flush=True)
    save(options.out, CPU, results)


if __name__ == "__main__":
    main()
