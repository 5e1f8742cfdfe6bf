"""The commands. Each imports its work when it runs, so that `rffm --help` does not wait for torch."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from rffm.cli.classify import SETTINGS, evaluate, finetune, train_classifier
from rffm.cli.inspect import inspect
from rffm.cli.options import ConfigOption, Overrides, Plugins, on_all_ranks, plain_warnings, run_plugins
from rffm.cli.replay import replay
from rffm.cli.report import report
from rffm.cli.synth import synth
from rffm.cli.use import embed, export, predict
from rffm.errors import RffmError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands(context: typer.Context) -> None:
    """Pretrain a foundation model on radio I/Q recordings, and put it to work."""
    context.with_resource(plain_warnings())


@app.command()
def pretrain(
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder. If the run is there, it goes on.")],
    data: Annotated[
        list[Path] | None,
        typer.Argument(metavar="DATA", help="Recordings, folders or globs. With none, signals are generated."),
    ] = None,
    config: ConfigOption = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Start from its weights, and without --config from its settings."),
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Resume although this setting, or `data`, has changed.")
    ] = None,
) -> None:
    """Pretrain a model on recordings without labels. By default it is mini, from random weights."""
    from rffm.config import load_config

    with on_all_ranks():
        if start_from and not config:
            from rffm.checkpoint import continued_config

            settings = continued_config(start_from, overrides or [])
        else:
            settings = load_config(config or "mini", overrides or [])
        run_plugins(plugins)

        from rffm.pretrain import pretrain

        pretrain(settings, out, data or [], allow=allow or [], start_from=start_from)


@app.command()
def doctor(config: ConfigOption = "small", overrides: Overrides = None) -> None:
    """Check the device and each kernel, at a model's sizes."""
    from rffm.cli.doctor import examine
    from rffm.config import load_config

    raise typer.Exit(0 if examine(load_config(config or "small", overrides or [])) else 1)


for command in report, replay, finetune, train_classifier, evaluate, predict, embed, export, inspect, synth:
    app.command(epilog=SETTINGS if command in (finetune, train_classifier) else None)(command)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes partial results
    try:
        app(prog_name="rffm")
    except RffmError as error:
        sys.exit(1 if error.echo else f"error: {error}")
