"""The training step beside the baseline's, timed interleaved on random data: python -m bench.step --help."""

import functools
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import rffm
from bench.baseline import BaselineStep
from bench.harness import in_turn, save
from bench.workloads import Workload
from rffm.runtime import Runtime

WORKLOADS = {
    "cpu": ["small:8x256", "small:2x1024", "mini:32x64", "small:8x256:ragged", "small:8x256:forward"],
    "cuda": [
        "small:256x256",
        "small:64x1024",
        "small:256x256:no-metadata",
        "small:256x256:ragged",
        "small:16x256",
        "mini:32x64",
        "base:8x1024",
    ],
}
VARIANTS = {"cpu": ["eager", "compiled"], "cuda": ["eager", "compiled", "compiled+graphs", "liger"]}


def runners_for(runtime: Runtime) -> list[str]:
    """Return ours and the baseline's variants. On a CPU with bf16 instructions, each also runs under bf16 autocast."""
    names = ["rffm", *VARIANTS[runtime.device.type]]
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    if runtime.device.type == "cpu" and runtime.dtype == torch.float32 and has_bf16:
        names += [f"{name}+bf16" for name in names]
    return names


def runner(name: str, workload: Workload, config: rffm.Config) -> tuple[Any, int]:
    """Return a call that makes one step and waits for it, and the step's valid tokens."""
    if name.endswith("+bf16"):
        name, config = name.removesuffix("+bf16"), config.model_copy(update={"precision": "bf16"})
    runtime = Runtime.of(config)
    batch = workload.batch(config.model.patch_size).to(runtime.device)
    if name != "rffm":
        baseline = BaselineStep(config, runtime.device, runtime.dtype, name)
        call = functools.partial(
            baseline.loss if workload.kind == "forward" else baseline, batch, workload.kind == "no-metadata"
        )
        return call, batch.valid_tokens
    task = rffm.build_task(config)
    if workload.kind == "forward":
        return torch.no_grad()(runtime.autocast()(lambda: task(batch).loss.item())), batch.valid_tokens
    return functools.partial(rffm.build_step(task, config), batch), batch.valid_tokens


def measure(workload: Workload, names: list[str], overrides: list[str], seconds: float) -> dict[str, dict[str, Any]]:
    """Return each runner's quartiles of valid tokens a second, seconds to its first step and, on a GPU, memory."""
    config, calls, found = rffm.load_config(workload.preset, overrides), {}, {}
    on_gpu = Runtime.of(config).device.type == "cuda"
    for name in names:
        started, before = time.perf_counter(), torch.cuda.memory_allocated() if on_gpu else 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        try:
            call, tokens = runner(name, workload, config)
            call()
            found[name] = {"seconds_to_first_step": time.perf_counter() - started}
            call(), call()  # a CUDA graph is recorded in the second
            calls[name] = call
        except Exception as error:  # one variant's failure leaves the others' figures
            found[name] = {"error": f"{type(error).__name__}: {error!s:.500}"}
        if on_gpu:
            found[name]["peak_bytes"] = torch.cuda.max_memory_allocated() - before
            torch.cuda.empty_cache()
    for name, spent in in_turn(calls, seconds).items():
        found[name]["tokens_per_second"] = statistics.quantiles(tokens / t for t in spent)
    return found


def summary(found: dict[str, dict[str, Any]]) -> str:
    rates = {name: row["tokens_per_second"][1] for name, row in found.items() if "error" not in row}
    baselines = [rate for name, rate in rates.items() if not name.startswith("rffm")]
    ratio = f"{rates['rffm'] / max(baselines):.2f}x" if baselines and "rffm" in rates else "-"
    if baselines and "rffm+bf16" in rates:
        ratio += f" ({rates['rffm+bf16'] / max(baselines):.2f}x in bf16)"
    figures = (
        f"{name} {rates[name]:,.0f}" if name in rates else f"{name} {row['error']}" for name, row in found.items()
    )
    return f"{ratio:>6}  tokens/s: {', '.join(figures)}"


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="Such as small:8x256 or mini:32x64:ragged.")] = None,
    run: Annotated[
        list[str] | None, typer.Option(help="rffm, eager, compiled, compiled+graphs or liger; +bf16 too.")
    ] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each workload.")] = 20,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time the step beside the baseline's variants, and print the ratio to the fastest."""
    runtime, results = Runtime.of(rffm.load_config("mini", overrides or [])), {}
    for text in workloads or WORKLOADS[runtime.device.type]:
        torch.compiler.reset()
        results[text] = measure(Workload.parse(text), run or runners_for(runtime), overrides or [], seconds)
        print(f"{text:<26}{summary(results[text])}", flush=True)
        save(out, runtime.device, results)
    raise typer.Exit(any("error" in row for found in results.values() for row in found.values()))


if __name__ == "__main__":
    typer.run(main)
