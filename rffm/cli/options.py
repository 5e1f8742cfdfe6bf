"""Options that several commands take."""

import contextlib
import os
import re
import runpy
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    str | None,
    typer.Option(metavar="PRESET_OR_YAML", help="tiny, mini[-contrastive], small[-contrastive], base or a file."),
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.steps=100.")
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", exists=True, dir_okay=False, help="Python that registers your parts."),
]
Datatype = Annotated[
    str | None, typer.Option(metavar="TYPE", help="How the samples are stored, such as cu8 or ci16_le.")
]
SampleRate = Annotated[float | None, typer.Option(metavar="HZ", help="The sample rate of the recordings.")]


def printable(text: str) -> str:
    """Return the text without a terminal's control codes, which names and labels from files may hold."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as an error is shown, without Python's file, line and source."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # matplotlib has one for each letter that it lacks
        warnings.showwarning = lambda message, *_, **__: _warn(message)
        yield


def _warn(message: object) -> None:
    from rffm.display import dropped_if_broken

    with dropped_if_broken(sys.stderr):
        typer.echo(printable(f"warning: {message}"), err=True)


def run_plugins(plugins: list[Path] | None) -> None:
    for plugin in plugins or []:
        runpy.run_path(str(plugin))


def on_all_ranks() -> contextlib.AbstractContextManager[None]:
    """Under torchrun, one rank's mistake stops all. Alone, a mistake need not wait for torch to load."""
    if "WORLD_SIZE" not in os.environ:
        return contextlib.nullcontext()
    from rffm.pretrain.ranks import join_ranks

    return join_ranks().failing_together()
