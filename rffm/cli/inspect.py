"""`rffm inspect`: what rffm makes of some files, before any training."""

import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rffm.cli.options import Datatype, Paths, printable
from rffm.errors import RecordingError, RffmError, listed

if TYPE_CHECKING:
    from rffm.recordings import Recording
    from rffm.recordings.levels import Levels


def inspect(
    paths: Paths,
    datatype: Datatype = None,
    force: Annotated[bool, typer.Option("--force", help="Use --datatype for all headerless and SigMF files.")] = False,
    sample_rate: Annotated[float | None, typer.Option(metavar="HZ", help="Replaces the files' own.")] = None,
    center_frequency: Annotated[float | None, typer.Option(metavar="HZ", help="Replaces the files' own.")] = None,
    spectrograms: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw a PNG of each recording here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each recording.")] = False,
) -> None:
    """Describe recordings. It shows each one's length, type, rate and frequency, and flags clipping and DC."""
    from rffm.recordings.finding import survey
    from rffm.recordings.levels import measure

    if force and (datatype, sample_rate, center_frequency) == (None, None, None):
        raise RffmError("--force needs a --datatype, a --sample-rate or a --center-frequency")
    recordings, problems, notes = survey(paths, datatype, sample_rate, center_frequency, force=force or None)
    shown = []
    for recording in recordings:
        try:
            levels = measure(recording)
            picture = _draw(recording, spectrograms) if spectrograms else None
        except RecordingError as error:
            problems.append(str(error))
            continue
        shown.append(len(recording))
        typer.echo(_json(recording, levels, picture) if as_json else _text(recording, levels, picture))
    if shown and not as_json:
        typer.echo(f"{_counted(len(shown), 'recording')}, {_counted(sum(shown), 'sample')}")
    for note in notes:
        typer.echo(printable(f"warning: {note}"), err=True)
    if problems:
        raise RecordingError("\n".join([f"{_counted(len(problems), 'path')} cannot be read:", *problems]))


def _text(recording: "Recording", levels: "Levels", picture: Path | None) -> str:
    origins, rate, examples = recording.origins, recording.sample_rate, recording.examples
    tunings = list(dict.fromkeys(_hertz(capture.center_frequency, "Hz") for capture in recording.captures))
    labels = sorted({annotation.label for annotation in recording.annotations if annotation.label})
    length = _counted(len(recording), "sample") + (f", {len(recording) / rate:,.4g} s" if rate else "")
    rows = [
        ("format", recording.format),
        ("length", length + f", in {len(recording.captures):,} captures" * (len(recording.captures) > 1)),
        ("type", _from(recording.datatype.name, origins.datatype)),
        ("rate", _from(_hertz(rate, "S/s"), origins.sample_rate)),
        ("frequency", _from(listed(tunings, 6), origins.center_frequency)),
        (
            "power",
            f"{levels.decibels:.1f} dB" + f", in {levels.measured:,} samples" * (levels.measured < len(recording)),
        ),
    ]
    if recording.bandwidth:
        rows.append(("bandwidth", _hertz(recording.bandwidth, "Hz")))
    if recording.annotations:
        rows.append(
            ("labels", f"{listed(labels, 6) or 'none'}, in {_counted(len(recording.annotations), 'annotation')}")
        )
    if examples:
        rows.append(("examples", f"{len(examples.labels):,} of {examples.length:,} samples"))
        rows.append(("classes", ", ".join(examples.classes)))
        rows.append(("SNR", f"{examples.snr.min():g} to {examples.snr.max():g} dB, nominal"))
    rows += [*levels.flags.items(), *(("warning", text) for text in recording.warnings)]
    if picture:
        rows.append(("picture", str(picture)))
    return printable("\n".join([str(recording), *(f"  {name:<10} {value}" for name, value in rows), ""]))


def _json(recording: "Recording", levels: "Levels", picture: Path | None) -> str:
    plain = ("member", "channel", "format", "sample_rate", "center_frequency", "bandwidth", "warnings")
    return json.dumps(
        {"path": str(recording.path), "samples": len(recording), "datatype": recording.datatype.name}
        | {name: getattr(recording, name) for name in plain}
        | {"origins": recording.origins._asdict(), "captures": [capture._asdict() for capture in recording.captures]}
        | {"annotations": len(recording.annotations), **levels._asdict(), "flags": list(levels.flags)}
        | {"picture": picture and str(picture)}
    )


def _draw(recording: "Recording", folder: Path) -> Path:
    from rffm.files import unused
    from rffm.report import draw_spectrogram

    title = recording.name.encode(errors="replace").decode()
    out = unused(folder, re.sub(r"[^\w.-]+", "_", title)[:80], ".png")  # captures often repeat their names
    pairs = zip(recording.captures, recording.captures[1:], strict=False)
    retunes = [after.start for before, after in pairs if before.center_frequency != after.center_frequency]
    rate, frequency = recording.sample_rate, recording.center_frequency
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draw_spectrogram(recording.read, len(recording), out, title, rate, frequency, retunes)
    except OSError as error:
        raise RffmError(f"{out}: {error.strerror}. Give --spectrograms a folder that can be written") from error
    return out


def _hertz(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    power = min(3, int(math.log10(max(abs(value), 1))) // 3)
    return f"{value / 1000**power:.10g} {('', 'k', 'M', 'G')[power]}{unit}"


def _from(value: str, origin: str | None) -> str:
    return f"{value} ({origin})" if origin else value


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
