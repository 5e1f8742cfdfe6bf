"""`rffm replay`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from rffm.cli.options import MovedData, Overrides, Plugins, on_all_ranks, run_plugins


def replay(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, for its latest failure, or one under its failures/.")
    ],
    data: MovedData = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Reproduce a non-finite step. It starts from the checkpoint before, and fails unless the same error comes."""
    with on_all_ranks():
        run_plugins(plugins)

        from rffm.pretrain import replay

        start, step, error = replay(run, data or [], overrides or [], quiet=False)
    if os.environ.get("RANK", "0") == "0":
        print(f"reproduced from {f'the checkpoint of step {start}' if start else 'the seed'}: at step {step} {error}")
