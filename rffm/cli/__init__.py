"""The commands. Each imports its work when it runs, so that `rffm --help` does not wait for torch."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from rffm.cli.apply import SETTINGS, embed, evaluate, export, finetune, predict, train_classifier
from rffm.cli.inspect import inspect
from rffm.cli.options import ConfigOption, Overrides, Plugins, on_all_ranks, plain_warnings, run_plugins
from rffm.errors import RffmError, out_of_memory_named

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands(context: typer.Context) -> None:
    """Pretrain a foundation model on radio I/Q recordings, and put it to work."""
    context.with_resource(plain_warnings())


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


def doctor(config: ConfigOption = "small", overrides: Overrides = None) -> None:
    """Check the device and each kernel, at a model's sizes."""
    from rffm.cli.doctor import examine
    from rffm.config import load_config

    raise typer.Exit(0 if examine(load_config(config or "small", overrides or [])) else 1)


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


def replay(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, for its latest failure, or one of its failures/.")],
    data: Annotated[
        list[Path] | None, typer.Argument(metavar="DATA", help="Where the run's recordings are, if they have moved.")
    ] = None,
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


def synth(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the recordings.")],
    classes: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help="Modulations such as BPSK,16QAM, or all, radioml2016, radioml2018."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=10**9, help="Examples of each class at each SNR.")] = 100,
    length: Annotated[int, typer.Option(min=1, max=2**24, help="Samples in an example.")] = 1024,
    snr: Annotated[str, typer.Option(metavar="DB,...", help="The SNRs in dB. inf adds no noise.")] = "0,10,20",
    seed: Annotated[int | None, typer.Option(min=0, help="Repeats an earlier set. By default it is new.")] = None,
    channel: Annotated[bool, typer.Option(help="Offsets, fading, phase noise and I/Q imbalance, beside noise.")] = True,
    layout: Annotated[
        Literal["clips", "bursts", "scene"],
        typer.Option(help="bursts: --count captures of each made-up device, such as doorbell. scene: all in one."),
    ] = "clips",
) -> None:
    """Write generated signals as labelled SigMF recordings, or as a receiver's captures."""
    from rffm.config.impairments import CHANNEL, Impairments
    from rffm.data.generated import fresh_seed, write_bursts, write_labelled, write_scene
    from rffm.signals.devices import DEVICES

    names = [name.strip() for name in classes.split(",")] if classes else []
    seed = fresh_seed() if seed is None else seed
    if layout != "clips":
        if (length, snr, channel) != (1024, "0,10,20", True):
            raise RffmError("--length, --snr and --no-channel are for clips. A device has its own length and SNR")
        (write_bursts if layout == "bursts" else write_scene)(out, names := names or [*DEVICES], count, seed)
        print(f"wrote {layout} of {', '.join(names)} to {out}, with --seed {seed}")
        return
    try:
        snrs = [float(text) for text in snr.split(",")]
    except ValueError as error:
        raise RffmError(f"--snr takes numbers with commas between them, such as -10,0,10, not {snr!r}") from error

    impairments = CHANNEL if channel else Impairments()
    written = write_labelled(out, names or ["radioml2016"], snrs, count, length, seed, impairments)
    print(f"wrote {written:,} examples of {length:,} samples to {out}, with --seed {seed}")


for command in (
    pretrain,
    doctor,
    report,
    replay,
    finetune,
    train_classifier,
    evaluate,
    predict,
    embed,
    export,
    inspect,
    synth,
):
    app.command(epilog=SETTINGS if command in (finetune, train_classifier) else None)(command)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes partial results
    try:
        with out_of_memory_named("free some, or raise this process's limit"):
            app(prog_name="rffm")
    except RffmError as error:
        sys.exit(1 if error.echo else f"error: {error}")
    except OSError as error:  # such as a full disk under the standard output
        sys.exit(f"error: {error}")
