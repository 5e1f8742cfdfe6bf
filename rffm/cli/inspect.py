"""`rffm inspect`: what rffm makes of recordings, and what a model or a run holds. It imports no torch."""

import json
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rffm.cli.options import Datatype, SampleRate, printable
from rffm.errors import RecordingError, RffmError, listed

if TYPE_CHECKING:
    from rffm.recordings import Recording
    from rffm.recordings.levels import Levels


def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Recordings, folders, globs, models or runs.")],
    datatype: Datatype = None,
    force: Annotated[bool, typer.Option("--force", help="Use --datatype also where only some files lack one.")] = False,
    sample_rate: SampleRate = None,
    center_frequency: Annotated[float | None, typer.Option(metavar="HZ", help="Their center frequency.")] = None,
    spectrograms: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw a PNG of each recording here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each recording or model.")] = False,
) -> None:
    """Describe recordings, models and runs. It shows lengths, rates and classes, and flags clipping and DC."""
    from rffm.recordings import short_names
    from rffm.recordings.finding import survey
    from rffm.recordings.levels import measure

    if force and not datatype:
        raise RffmError("--force needs a --datatype")
    models = {path: file for path in paths if (file := _model_file(Path(path)))}
    found = survey([x for x in paths if x not in models], datatype, sample_rate, center_frequency, force=force or None)
    problems, lengths = found.problems, []
    for path, file in models.items():
        try:
            typer.echo(_model(Path(path), file, as_json))
        except RffmError as error:
            problems.append(str(error))
    for recording, name in short_names(found.recordings).items():
        try:
            levels = measure(recording)
            picture = _draw(recording, name, spectrograms) if spectrograms else None
        except RecordingError as error:
            problems.append(str(error))
            continue
        lengths.append(len(recording))
        typer.echo(_json(recording, levels, picture) if as_json else _text(recording, levels, picture))
    if lengths and not as_json:
        skipped = f"; skipped {_counted(len(found.skipped), 'other file')}" * bool(found.skipped)
        skipped += f": {listed(short_names(found.skipped).values(), 5)}" * bool(found.skipped)
        typer.echo(printable(f"{_counted(len(lengths), 'recording')}, {_counted(sum(lengths), 'sample')}{skipped}"))
    for note in found.notes:
        typer.echo(printable(f"warning: {note}"), err=True)
    if problems:
        raise RecordingError("\n".join([f"{_counted(len(problems), 'path')} cannot be read:", *problems]))


def _table(title: object, rows: list[tuple[str, str]]) -> str:
    width = max(10, *(len(name) for name, _ in rows))
    return printable("\n".join([str(title), *(f"  {name:<{width}} {value}" for name, value in rows), ""]))


def _text(recording: "Recording", levels: "Levels", picture: Path | None) -> str:
    from rffm.recordings.levels import may_hide_nan

    origins, rate, examples = recording.origins, recording.sample_rate, recording.examples
    tunings = list(dict.fromkeys(_hertz(capture.center_frequency, "Hz") for capture in recording.captures))
    labels = sorted({annotation.label for annotation in recording.annotations if annotation.label})
    length = _counted(len(recording), "sample") + (f", {len(recording) / rate:,.4g} s" if rate else "")
    measured = f", in {levels.measured:,} samples" * (levels.measured < len(recording))
    rows = [
        ("format", recording.format),
        ("length", length + f", in {len(recording.captures):,} captures" * (len(recording.captures) > 1)),
        ("type", _from(recording.datatype.name, origins.datatype)),
        ("rate", _from(_hertz(rate, "S/s"), origins.sample_rate)),
        ("frequency", _from(listed(tunings, 6), origins.center_frequency)),
        ("power", f"{levels.decibels:.1f} dB{measured}"),
    ]
    if may_hide_nan(recording):
        rows.append(("NaN", "none among those samples; the file is too long to search in full"))
    if recording.bandwidth:
        rows.append(("bandwidth", _hertz(recording.bandwidth, "Hz")))
    if annotations := recording.annotations:
        rows.append(("labels", f"{listed(labels, 6) or 'none'}, in {_counted(len(annotations), 'annotation')}"))
    if examples:
        rows.append(("examples", f"{len(examples.labels):,} of {examples.length:,} samples"))
        rows.append(("classes", _from(listed(examples.classes, 100), examples.source)))
        if len(snr := examples.snr[examples.snr == examples.snr]):
            rows.append(("SNR", f"{snr.min():g} to {snr.max():g} dB, nominal"))
    rows += [*levels.flags.items(), *(("warning", text) for text in recording.warnings)]
    return _table(recording, [*rows, ("picture", str(picture))] if picture else rows)


def _json(recording: "Recording", levels: "Levels", picture: Path | None) -> str:
    plain = ("member", "channel", "format", "sample_rate", "center_frequency", "bandwidth", "warnings")
    examples = recording.examples
    return json.dumps(
        {"path": str(recording.path), "samples": len(recording), "datatype": recording.datatype.name}
        | {name: getattr(recording, name) for name in plain}
        | {"origins": recording.origins._asdict(), "captures": [capture._asdict() for capture in recording.captures]}
        | {"annotations": len(recording.annotations), **levels._asdict(), "flags": list(levels.flags)}
        | {"examples": examples and len(examples.labels), "classes": examples and examples.classes}
        | {"picture": picture and str(picture)}
    )


def _draw(recording: "Recording", name: str, folder: Path) -> Path:
    from rffm.files import unused
    from rffm.report import draw_spectrogram

    title = name.encode(errors="replace").decode()
    stem = re.sub(r"[^\w.-]+", "_", title).strip("_").encode()[-200:].decode(errors="ignore")
    out = unused(folder, stem.lstrip("."), ".png")
    rate, frequency = recording.sample_rate, recording.center_frequency
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draw_spectrogram(recording.read, len(recording), out, title, rate, frequency, recording.retunes)
    except OSError as error:
        raise RffmError(f"{out}: {error.strerror}. Give --spectrograms a folder that can be written") from error
    return out


def _model_file(path: Path) -> Path | None:
    """Return the path if it is a model, or the last checkpoint if it is a run or a run's folder of checkpoints."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if path.suffix == ".safetensors" and not os.path.isdir(path):  # noqa: PTH112
        return path
    steps = "step-[0-9]*.safetensors"
    return max([*path.glob(f"checkpoints/{steps}"), *path.glob(steps)], default=None)


def _model(path: Path, file: Path, as_json: bool) -> str:
    """Describe a classifier or a checkpoint from its header alone, with whatever fields that has."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as stored:
            header = json.loads((stored.metadata() or {})["rffm"])
            names = [name for name in stored.keys() if not name.startswith(("optimizer.", "trained_on"))]  # noqa: SIM118
            weights = sum(math.prod(stored.get_slice(name).get_shape()) for name in names)
        header = {key: value for key, value in header.items() if key not in ("optimizer", "checksum")}
        rows = _card_rows(dict(header["classifier"])) if "classifier" in header else []
        rows += _run_rows(header["config"], header["step"], not rows) if not rows or "config" in header else []
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RffmError(f"{file}: it is missing, damaged, or no model or checkpoint of rffm's ({error})") from error
    if as_json:
        return json.dumps({"path": str(file), "weights": weights} | header)
    return _table(path, [*rows, ("weights", f"{weights:,}"), ("file", f"{file}, format {header.get('format')}")])


def _card_rows(card: dict[str, Any]) -> list[tuple[str, str]]:
    rates = [_hertz(rate, "S/s") for rate in card.pop("sample_rates", [])]
    return [
        ("classes", listed(card.pop("labels"), 100) or "none"),
        ("window", _counted(card.pop("input_samples"), "sample")),
        ("rates", listed(rates) or "unknown"),
        ("model", _settings(card.pop("architecture"))),
        *((key, text) for key, value in card.items() if (text := _settings(value))),
    ]


def _run_rows(config: dict[str, Any], step: int, pretraining: bool) -> list[tuple[str, str]]:
    data, rows = config["data"], []
    sources = [data, *data.get("sources", [])]
    if pretraining:
        rates = sorted({source["sample_rate"] for source in sources if source.get("sample_rate")})
        rows += [
            ("classes", "none: it is a pretraining run"),
            ("window", _counted(data["patches"] * config["model"]["patch_size"], "sample")),
            ("rates", listed([f"{_hertz(rate, 'S/s')} (given)" for rate in rates]) or "any: the rate is an input"),
            ("model", _settings(config["model"])),
            ("objective", _settings(config["objective"])),
            ("data", listed([*data["paths"], *(x["path"] for x in sources[1:])], 5) or "generated signals"),
        ]
    steps = f"step {step:,} of {config['train']['steps']:,}, in batches of {data['batch_size']}"
    return [*rows, ("training", steps), ("optimizer", _settings(config["optimizer"]))]


def _settings(value: Any) -> str:
    """Return a short text for any JSON. A long list, such as a class's mean embedding, shows only its length."""
    if isinstance(value, dict):
        texts = ((key, _settings(item)) for key, item in value.items())
        return listed([text if key == "name" else f"{key} {text}" for key, text in texts if text])
    if isinstance(value, list):
        return f"({len(value):,} values)" if len(value) > 12 else f"[{listed([*map(_settings, value)])}]" * bool(value)
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _hertz(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    power = min(3, int(math.log10(max(abs(value), 1))) // 3)
    return f"{value / 1000**power:.10g} {('', 'k', 'M', 'G')[power]}{unit}"


def _from(value: str, origin: str | None) -> str:
    return f"{value} ({origin})" if origin else value


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
