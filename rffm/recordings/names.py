"""What recorders put in a file's name: the sample rate, the center frequency, and whether it is I/Q at all."""

import re
from decimal import Decimal

from rffm.recordings.recording import Recording

FASTEST_RATE = 250e6  # above this, a lone "433.92MHz" cannot be somebody's sample rate or bandwidth

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_URH = r"\d{1,12}(?:[_.,]\d{1,9})?[kmg]?"
_GQRX = r"gqrx_\d{8}_\d{6}_(?P<frequency>\d{1,12})_(?P<rate>\d{1,12})_fc"
_SATDUMP = r"(?<![^_])(?P<rate>\d{4,12})sps_(?P<frequency>\d{1,12})hz"
_SIGDIGGER = r"sigdigger_\d{8}_\d{6}z_(?P<rate>\d{1,12})_(?P<frequency>\d{1,12})_"
# The recorders whose numbers have no unit, or a form of their own. The others follow the rule of `_NUMBER`.
_RECORDERS = (
    _GQRX,
    _SATDUMP,
    _SIGDIGGER,
    r"^g\d+_(?P<frequency>\d{1,6}(\.\d{1,9})?m)_(?P<rate>\d{1,6}k)(?![a-z0-9.])",  # rtl_433
    r"^\d{8}t\d{6}z_(?P<frequency>\d{1,12})_(.*_)?iq$",  # KiwiSDR
    r"t\d\d_\d\d_\d\dz_(?P<kilohertz>\d{1,9}\.\d{1,3})_iq$",  # and its web page
    rf"-(?P<frequency>{_URH})hz-(?P<rate>{_URH})sps",  # URH, which writes 433_92MHz
)
# Words that mark a number as something else. Only the first few come before one that is as large as 433M.
_WIDTH = r"bw|bandwidth|span|if|offset|shift|step"
_OTHER = (
    rf"{_WIDTH}|wide|rbw|dev|deviation|cfo|spacing|scs|tone|filter|cutoff|lpf|prf|baud|bps|syms?|symbols?|bits?|chips?"
    r"|(?:data|frame)(?=[-_ ]?rate)|n|num|samples|frames|packets|points|pts|fft|len|length|dist|distance|alt|height"
)
_NUMBER = re.compile(
    rf"""(?<![a-z0-9.])(?<![a-z]_[-+])  # a number with a sign is an offset
    (?:(?:(?P<other>(?:{_OTHER})(?:[-_ ]?(?:rate|freq))?)  # a word before the number may say what it is
        |(?P<is_rate>fs|sr|(?:sampl?(?:e|ing)?[-_ ]?)?rate|s(?=\d))
        |(?P<is_frequency>fc|cf|freq|frequency|center|centre|f(?=\d)))[-_ =+]{{0,3}})?
    (?P<split>(?<!\d[-:])\d{{1,4}}[_,](?=\d{{1,3}}[kmg]))?  # the 433 of 433_92M may or may not belong to the number
    (?P<digits>\d{{1,12}}(?:[.p]\d{{1,9}})?(?:e\+?0?\d)?)
    (?:[_ ]?(?P<prefix>[kmg]?)(?P<unit>hz|sps)|(?P<bare>[kmg]?))(?![a-z0-9]|\.\d)
    (?=[-_ ](?P<after>{_OTHER})(?![a-z0-9]))?  # and so may a word after it""",
    re.IGNORECASE | re.VERBOSE,
)
_TIME = re.compile(r"(?<!\d)(\d{8}[_t-]\d{6}|\d\d-\d\d-\d\d(?!\d)|\d{4} \d{6})", re.IGNORECASE)
_AUDIO = re.compile(
    r"(^|[^a-z])(audio|af)([^a-z]|$)|gqrx_\d{8}_\d{6}(_\d+)?$|^\d{8}t\d{6}z_\d+_(.*_)?(sa[ms]|qam|drm)$"
)


def parse_name(stem: str, known_rate: float | None = None) -> tuple[float | None, float | None]:
    """Return the sample rate and the center frequency. One that the name gives twice, or unclearly, is None."""
    for pattern in _RECORDERS:
        if match := re.search(pattern, stem.lower()):
            fields = match.groupdict()
            return _hertz(fields.get("rate", "0")) or None, _hertz(fields.get("frequency") or f"{fields['kilohertz']}k")
    rtl_433, stamped = bool(re.match(r"g\d+_", stem)), bool(_TIME.search(stem))
    rates: set[float | None] = set()
    frequencies: dict[float | None, bool] = {}  # and whether the name vouches for it, in any band
    claimed = -1  # where the word starts that the number before took for its own
    for number in _NUMBER.finditer(stem):
        digits, scale = number["digits"].lower(), (number["prefix"] or number["bare"] or "").lower()
        unit, marked = (number["unit"] or "").lower(), number["is_rate"] or number["is_frequency"]
        value = _hertz(digits.replace("p", ".") + scale)
        metres = number["bare"] == "m" and not (marked or rtl_433) and (digits.isdigit() or value < FASTEST_RATE)
        # Without a unit, the 2404 of "f2404" may be in MHz, and the number of "s20240102" a date.
        unclear = not (unit or scale) and not (marked and value >= 1e6 and (len(marked) > 1 or "e" in digits))
        plain = marked or unit == "sps" or (value > FASTEST_RATE and number["after"] != "samples")
        # "8sps" is samples per symbol, and "8k" the size of an FFT.
        small = value < (1000 if unit == "sps" else 10_000 if number["bare"] and not marked else 0)
        # The word before a number is not about it in 125k_bw_1Msps, nor in iq_samples_433M.
        too_large = value > FASTEST_RATE and not re.fullmatch(_WIDTH, (number["other"] or "").lower())
        other = number["other"] and not (too_large or (plain and number.start() == claimed))
        if number["after"] and not (plain or other):
            claimed = number.start("after")
        if other or (number["after"] and not plain) or metres or unclear or small:
            continue
        certain = None if number["split"] else value
        if number["is_rate"] or unit == "sps" or (number["bare"] in ("k", "K") and not marked):
            rates.add(certain)
        elif unit or marked or scale == "m":
            # Recorders stamp the time, and give the frequency to a kilohertz or better. People write "20MHz".
            precise = scale != "m" or len(digits.partition(".")[2]) >= 3
            frequencies[certain] = bool(marked) or rtl_433 or (stamped and precise)
    rate = (rates.pop() or None) if len(rates) == 1 else None
    frequency, vouched = frequencies.popitem() if len(frequencies) == 1 else (None, False)
    known_rate = known_rate if (frequency or 0) % 1e6 else None  # a round number may well be the signal's width
    lowest = min(rate or known_rate or FASTEST_RATE, FASTEST_RATE)  # no more than that may be a rate or a bandwidth
    return rate, frequency if vouched or (frequency or 0) > lowest else None


def _hertz(text: str) -> float:
    number = text.rstrip("kmg")
    return float(Decimal(re.sub("[_,]", ".", number)) * _FACTORS[text[len(number) :]])  # 433.92 * 1e6 is not exact


def named(recording: Recording) -> Recording:
    """Fill in, from the file's name, what the file itself does not say."""
    values = parse_name(recording.path.stem, recording.sample_rate)
    return recording.with_metadata(*values, origin="file name", replace=False)


def implied_datatype(stem: str, by_extension: str | None) -> str | None:
    """Return the datatype that a recorder's name gives, where the extension gives none or a real-valued one."""
    if by_extension is None:
        return "cf32_le" if any(re.search(x, stem.lower()) for x in (_GQRX, _SIGDIGGER + "float32_iq")) else None
    return f"c{by_extension[1:]}" if by_extension[0] == "r" and re.search(_SATDUMP, stem.lower()) else None


def is_audio(stem: str) -> bool:
    """Whether a WAV's name is one that recorders give to demodulated audio."""
    return bool(_AUDIO.search(stem.lower())) and not re.search(r"(^|[^a-z])(iq|rf|baseband)([^a-z]|$)", stem.lower())
