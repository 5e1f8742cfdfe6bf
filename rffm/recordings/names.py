"""The sample rate and center frequency that recorders put in a file's name."""

import re
from decimal import Decimal

from rffm.recordings.recording import Recording

FASTEST_RATE = 250e6  # above this, a lone "433.92MHz" cannot be somebody's sample rate

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_URH = r"\d{1,12}(?:[_.,]\d{1,9})?[kmg]?"
GQRX = re.compile(r"gqrx_\d{8}_\d{6}_(?P<frequency>\d{1,12})_(?P<rate>\d{1,12})_fc")
_RECORDERS = (
    GQRX,
    re.compile(r"_\d{8}_\d{6}z?_(?P<frequency>\d{1,12}k?)hz(_iq|_rf|$)"),  # SDR#, HDSDR, SDRuno
    re.compile(r"^baseband_(?P<frequency>\d{1,12})hz_"),  # SDR++
    re.compile(r"^\d{8}t\d{6}z_(?P<frequency>\d{1,12})_(.*_)?iq$"),  # KiwiSDR
    re.compile(rf"-(?P<frequency>{_URH})hz-(?P<rate>{_URH})sps"),  # URH, which writes 433_92MHz
)
# rtl_433's words. `before` catches the 433 of "433_92M", which may or may not belong to the number.
_WORD = re.compile(
    r"(?<![a-z0-9.])(?P<before>\d{1,4}[_,](?=\d+[a-z]))?(?P<number>\d{1,12}(?:\.\d{1,9})?)"
    r"(?:(?P<frequency>m|[kmg]?hz)|(?P<rate>k|[kmg]?sps))(?![a-z0-9])"
)


def parse_name(stem: str) -> tuple[float | None, float | None]:
    """The rate and the frequency. One that the name gives in two ways, or ambiguously, stays unknown."""
    stem = stem.lower()
    for pattern in _RECORDERS:
        if match := pattern.search(stem):
            text = match.groupdict().get("rate")
            return (_hertz(text) or None) if text else None, _hertz(match["frequency"])
    words = list(_WORD.finditer(stem))
    rate, frequency = _only(words, "rate") or None, _only(words, "frequency")
    if frequency is not None and rate is None and frequency <= FASTEST_RATE and not re.match(r"g\d+_", stem):
        frequency = None
    return rate, frequency


def _only(words: list[re.Match[str]], kind: str) -> float | None:
    values = {
        None if word["before"] else _hertz(word["number"] + word[kind].removesuffix("hz").removesuffix("sps"))
        for word in words
        if word[kind]
    }
    return values.pop() if len(values) == 1 else None


def _hertz(text: str) -> float:
    number = text.rstrip("kmg")
    return float(Decimal(re.sub("[_,]", ".", number)) * _FACTORS[text[len(number) :]])  # 433.92 * 1e6 is not exact


def named(recording: Recording) -> Recording:
    """Fill in, from the file's name, what the file itself does not say."""
    return recording.with_metadata(*parse_name(recording.path.stem), origin="file name", replace=False)
