"""The ratio of each op of the step to its baselines, timed interleaved: python -m bench.ops --help."""

import functools
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer

import rffm
from bench.harness import in_turn, save
from rffm.runtime import Runtime, device_of, sizes_of
from rffm_kernels.equivalence import forward_and_backward, tensors_in
from rffm_kernels.table import OPS, Draw, Op

# How many times a memory-bound op must move its first argument's bytes, forward and backward.
PASSES = {"add_rms_norm": 8, "swiglu": 8, "squared_norms": 1, "adamw": 8}
FLAT_OPS, FLAT_ROWS = ("squared_norms", "adamw"), 24_700  # the rows of the `small` model
STEP_OPS = [name for name in OPS if name not in ("convolve", "relu_norm", "gru")]  # bench.classifiers has those


def sdpa(q: Any, k: Any, v: Any, offsets: Any, length: int) -> Any:
    """On sequences of one length, which need no scatter and no gather."""
    heads = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)


def liger(name: str) -> Callable[..., Any] | None:
    from liger_kernel.transformers import functional as liger

    def norm_rope(q: Any, k: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any) -> Any:
        q, k = (liger.liger_rms_norm(x, w, 1e-6)[None].transpose(1, 2) for x, w in ((q, q_weight), (k, k_weight)))
        return liger.liger_rope(q, k, cos.repeat(1, 2)[None], sin.repeat(1, 2)[None])

    return {
        "add_rms_norm": lambda x, update, weight: liger.liger_fused_add_rms_norm(update, x, weight, 1e-6),
        "qk_norm_rope": norm_rope,
        "swiglu": liger.liger_swiglu,
    }.get(name)


def workload(op: Op, config: rffm.Config) -> tuple:
    """Return the op's case at the config's sizes. A CPU takes at most 8 sequences."""
    if op.name in FLAT_OPS:
        return op.case(sizes_of(config), [FLAT_ROWS * config.model.layers // 16], 0)
    sequences = config.data.batch_size if device_of(config).type == "cuda" else min(8, config.data.batch_size)
    return op.case(sizes_of(config), [3 + config.data.patches] * sequences, 0)


def measure(op: Op, config: rffm.Config, seconds: float) -> dict[str, Any]:
    """Return each runner's quartiles in microseconds and, if memory-bound, its bandwidth as a fraction of a copy's."""
    runtime = Runtime.of(config)
    draw = Draw(torch.float32 if op.name in FLAT_OPS else runtime.dtype, runtime.device)
    reference = functools.partial(op.function, backend="reference")
    runners = {
        "rffm": lambda: functools.partial(op.function, backend=runtime.backend),
        "reference": lambda: reference,
        "compiled": lambda: torch.compile(reference, fullgraph=True, dynamic=False),
        "sdpa": lambda: sdpa if op.name == "causal_attention" else None,
        "liger": lambda: liger(op.name) if runtime.device.type == "cuda" and find_spec("liger_kernel") else None,
    }
    calls, found = {}, {}
    for name, build in runners.items():
        arguments = op.arguments(draw, *workload(op, config))  # its own: Liger writes into them
        try:
            if function := build():
                calls[name] = forward_and_backward(function, arguments)
        except Exception as error:  # one runner's failure leaves the others' figures
            found[name] = {"error": f"{type(error).__name__}: {error!s:.500}"}
    source = tensors_in(arguments)[0].detach()
    calls["copy"] = functools.partial(torch.empty_like(source).copy_, source)
    times = in_turn(calls, seconds, runtime.device)
    copy = statistics.median(times.pop("copy"))
    for name, spent in times.items():
        found[name] = {"microseconds": statistics.quantiles(1e6 * t for t in spent)}
        if op.name in PASSES:
            found[name]["fraction_of_copy"] = PASSES[op.name] / 2 * copy / statistics.median(spent)
    return found


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(STEP_OPS))] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Changes to the `small` preset.")] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each op.")] = 2,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time the ops at the sizes of `small`, with 8 sequences on a CPU, and print the ratio to the fastest baseline."""
    config, results = rffm.load_config("small", overrides or []), {}
    device = Runtime.of(config).device
    for name in names or STEP_OPS:
        torch.compiler.reset()
        results[name] = found = measure(OPS[name], config, seconds)
        medians = {who: row["microseconds"][1] for who, row in found.items() if "error" not in row}
        ratio = min(t for who, t in medians.items() if who != "rffm") / medians.get("rffm", float("inf"))
        figures = ", ".join(f"{who} {medians[who]:,.0f}" if who in medians else f"{who} failed" for who in found)
        print(f"{name:<18}{ratio:5.2f}x  us: {figures}", flush=True)
        save(out, device, results)
    raise typer.Exit(any("error" in row for found in results.values() for row in found.values()))


if __name__ == "__main__":
    typer.run(main)
