"""`rffm report`."""

from pathlib import Path
from typing import Annotated

import typer

from rffm.cli.options import MovedData, Plugins, run_plugins


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder. The run may still be going.")],
    data: MovedData = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For the pictures. By default RUN/report.")] = None,
    plugins: Plugins = None,
) -> None:
    """Draw a run's curves, and predicted against true patches."""
    run_plugins(plugins)

    from rffm.pretrain.pictures import draw_report

    for path in draw_report(run, out or run / "report", data or []):
        print(f"wrote {path}")
