"""`rffm synth`. It imports its work when it runs, so that `rffm --help` does not wait for torch."""

from pathlib import Path
from typing import Annotated

import typer

from rffm.errors import RffmError


def synth(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the recordings.")],
    classes: Annotated[
        str, typer.Option(metavar="NAME,...", help="Modulations such as BPSK,16QAM, or all, radioml2016, radioml2018.")
    ] = "radioml2016",
    count: Annotated[int, typer.Option(min=1, max=10**9, help="Examples of each class at each SNR.")] = 100,
    length: Annotated[int, typer.Option(min=1, max=2**24, help="Samples in an example.")] = 1024,
    snr: Annotated[str, typer.Option(metavar="DB,...", help="The SNRs in dB. inf adds no noise.")] = "0,10,20",
    seed: Annotated[int | None, typer.Option(min=0, help="Repeats an earlier set. By default it is new.")] = None,
    channel: Annotated[bool, typer.Option(help="Offsets, fading, phase noise and I/Q imbalance, beside noise.")] = True,
) -> None:
    """Write generated signals as labelled SigMF recordings."""
    try:
        snrs = [float(text) for text in snr.split(",")]
    except ValueError as error:
        raise RffmError(f"--snr takes numbers with commas between them, such as -10,0,10, not {snr!r}") from error

    from rffm.config.impairments import CHANNEL, Impairments
    from rffm.data.generated import fresh_seed, write_labelled

    names = [name.strip() for name in classes.split(",")]
    seed = fresh_seed() if seed is None else seed
    written = write_labelled(out, names, snrs, count, length, seed, CHANNEL if channel else Impairments())
    print(f"wrote {written:,} examples of {length:,} samples to {out}, with --seed {seed}")
