"""`rffm report`."""

from pathlib import Path
from typing import Annotated

import typer

from rffm.cli.options import Plugins, run_plugins


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder. The run may still be going.")],
    more: Annotated[
        list[Path] | None,
        typer.Argument(metavar="RUN_OR_DATA", help="Runs to draw with it, or its recordings if they have moved."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For the pictures. By default RUN/report.")] = None,
    plugins: Plugins = None,
) -> None:
    """Draw a run's curves, and predicted against true patches, or the curves of several runs together."""
    run_plugins(plugins)

    from rffm.pretrain.pictures import draw_report

    for path in draw_report(run, out or run / "report", more or []):
        print(f"wrote {path}")
