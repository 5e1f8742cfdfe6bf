"""Run Python on the mock CUDA runtime, and print its counts."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from bench.mock_cuda import CARDS, ROOT, environment, obstacle

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def main(
    arguments: Annotated[list[str], typer.Argument(help="Python's own, such as: -m rffm pretrain --out RUN")],
    card: Annotated[str, typer.Option(help=", ".join(CARDS))] = "H100",
    arch: Annotated[int | None, typer.Option(help="In place of the card's, such as 86 for sm_86.")] = None,
    gib: Annotated[float | None, typer.Option(help="In place of the card's memory.")] = None,
    gpus: int = 1,
    autotune: Annotated[bool, typer.Option(help="Without it, only the default tile configs are compiled.")] = True,
    last_wins: Annotated[bool, typer.Option(help="Of candidates with equally many launches, pick the last.")] = False,
    fault: Annotated[
        str | None, typer.Option(metavar="KERNEL[:THREADS]", help="A Triton kernel that breaks the CUDA context.")
    ] = None,
    trace: Annotated[bool, typer.Option(help="Print each Triton launch.")] = False,
    summary: Annotated[bool, typer.Option(help="Print the counts at the end.")] = True,
    cache: Annotated[Path, typer.Option(envvar="MOCK_CUDA_CACHE")] = ROOT / "build" / "mock-cuda",
) -> None:
    """Run Python on a mock GPU, and print its launches, syncs, graphs and memory."""
    if reason := obstacle():
        sys.exit(reason)
    if card.upper() not in CARDS:
        raise typer.BadParameter(f"choose one of {', '.join(CARDS)}, or give --arch and --gib", param_hint="--card")
    chosen = CARDS[card.upper()]
    if arch or gib:
        arch, mib = arch or chosen.arch, int(gib * 1024) if gib else chosen.mib
        chosen = chosen._replace(name=f"sm_{arch}", arch=arch, mib=mib)
    kernel, _, threads = (fault or "").partition(":")
    settings = {
        "GPUS": gpus,
        "NO_AUTOTUNE": int(not autotune),
        "LAST_WINS": int(last_wins),
        "FAULT": kernel,
        "FAULT_THREADS": threads,
        "TRACE": int(trace),
        "SUMMARY": int(summary),
    }
    variables = environment(chosen, cache) | {f"MOCK_CUDA_{name}": str(x) for name, x in settings.items() if x}
    os.execve(sys.executable, [sys.executable, "-u", *arguments], variables)


app()
