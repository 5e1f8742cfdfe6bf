"""The training step beside the peer's, timed in turn on random data: python -m bench.step --help."""

import functools
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import rffm
from bench.harness import in_turn, save
from bench.peer import PeerStep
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


def runner(name: str, workload: Workload, config: rffm.Config) -> tuple[Any, int]:
    """A call that makes one step and waits for it, and the step's valid tokens. `name` is rffm or a peer's variant."""
    runtime = Runtime.of(config)
    batch = workload.batch(config.model.patch_size).to(runtime.device)
    if name != "rffm":
        peer = PeerStep(config, runtime.device, runtime.dtype, name)
        call = functools.partial(
            peer.loss if workload.kind == "forward" else peer, batch, workload.kind == "no-metadata"
        )
        return call, batch.valid_tokens
    task = rffm.build_task(config)
    if workload.kind == "forward":
        return torch.no_grad()(runtime.autocast()(lambda: task(batch).loss.item())), batch.valid_tokens
    return functools.partial(rffm.build_step(task, config), batch), batch.valid_tokens


def measure(workload: Workload, names: list[str], overrides: list[str], seconds: float) -> dict[str, dict[str, Any]]:
    """For each runner: quartiles of valid tokens a second, seconds to its first step, and on a GPU its memory."""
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
    peers = [rate for name, rate in rates.items() if name != "rffm"]
    ratio = f"{rates['rffm'] / max(peers):.2f}x" if peers and "rffm" in rates else "-"
    figures = (
        f"{name} {rates[name]:,.0f}" if name in rates else f"{name} {row['error']}" for name, row in found.items()
    )
    return f"{ratio:>6}  tokens/s: {', '.join(figures)}"


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="Such as small:8x256 or mini:32x64:ragged.")] = None,
    run: Annotated[list[str] | None, typer.Option(help="rffm, eager, compiled, compiled+graphs or liger.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each workload.")] = 20,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time the step beside the peer's variants, and print the ratio to the fastest."""
    device, results = Runtime.of(rffm.load_config("mini", overrides or [])).device, {}
    for text in workloads or WORKLOADS[device.type]:
        torch.compiler.reset()
        results[text] = measure(Workload.parse(text), run or ["rffm", *VARIANTS[device.type]], overrides or [], seconds)
        print(f"{text:<26}{summary(results[text])}", flush=True)
        save(out, device, results)
    raise typer.Exit(any("error" in row for found in results.values() for row in found.values()))


if __name__ == "__main__":
    typer.run(main)
