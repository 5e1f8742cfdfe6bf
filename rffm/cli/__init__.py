"""The commands. Each imports its work when it runs, so that `rffm --help` does not wait for torch."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from rffm.cli.inspect import inspect
from rffm.cli.synth import synth
from rffm.errors import RffmError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands() -> None:
    """Pretrain a foundation model on radio I/Q recordings."""


ConfigOption = Annotated[str, typer.Option(metavar="PRESET_OR_YAML", help="tiny, mini, small, base or a file.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.steps=100.")
]


@app.command()
def pretrain(
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the metrics and checkpoints.")],
    data: Annotated[
        list[Path] | None, typer.Argument(help="Recordings, folders or globs. With none, signals are generated.")
    ] = None,
    config: ConfigOption = "mini",
    overrides: Overrides = None,
    plugins: Annotated[
        list[Path] | None,
        typer.Option(
            "--plugin", exists=True, dir_okay=False, help="A Python file to run first, to fill the registries."
        ),
    ] = None,
) -> None:
    """Train a model to predict the next I/Q patch."""
    from rffm.config import load_config

    settings = load_config(config, overrides or [])
    for plugin in plugins or []:
        runpy.run_path(str(plugin))

    from rffm.pretrain import pretrain

    pretrain(settings, out, data or [])


@app.command()
def doctor(config: ConfigOption = "small", overrides: Overrides = None) -> None:
    """Show the device, and each op's check and variant at a model's sizes."""
    from rffm.cli.doctor import examine
    from rffm.config import load_config

    raise typer.Exit(0 if examine(load_config(config, overrides or [])) else 1)


app.command()(inspect)
app.command()(synth)


def main() -> None:
    try:
        app(prog_name="rffm")
    except RffmError as error:
        sys.exit(f"error: {error}")
