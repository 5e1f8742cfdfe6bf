"""Training and held-out data that share no sample: for the segments of pretraining, and for the rows of a Dataset.

Rows are held out in units that stay together: recordings or, where those are too few, parts of them in time. The hash
of a recording's samples decides its side, so copies stay together and a new recording moves no old one.

Units, strata and classes are arrays with a code from 0 for each row. Units are held out in the order of their codes.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from rffm.config import Config
from rffm.data.contents import content_hashes
from rffm.data.segments import Segments
from rffm.errors import listed
from rffm.recordings import RecordingWarning

FEWEST_RECORDINGS = 5  # in a source of pretraining, or else it is split by time
SALT = 0x9E3779B97F4A7C15  # pretraining's, for every seed: a run that starts from another's weights has its split
NEVER = np.iinfo(np.int64).max
FEW_RECORDINGS = (
    "too few recordings to hold one out for {}: parts of one recording are on both sides of the split, so accuracy may "
    "be higher than on new recordings"
)
ALL_OVERLAP = "nothing of {} is held out, since its windows share samples with those that are needed for training"


def split_segments(segments: Segments, sources: np.ndarray, config: Config) -> tuple[Segments, Segments, str]:
    """Return the segments to train on and to validate on, some of them empty. Each source is split alone.

    The third result is the `data.split` to resume with. A run that began with too few recordings to hold one out has
    trained on them all, so it must go on splitting by time however many are added.
    """
    fraction, method, window = config.data.validation_share, config.data.split, config.window
    if not fraction:
        return segments, segments[:0], method
    order = np.lexsort((segments.each(lambda x: x.examples is not None), sources))
    segments, sources = segments[order], sources[order]
    if method != "shuffle":
        units, chosen = _drawn(content_hashes(segments), SALT, fraction)
        few = np.bincount(units, _unit_counts(units, sources) < FEWEST_RECORDINGS)[units] > 0
        few |= segments.each(lambda x: method == "time" and not x.examples)
        held = _hold_out(units, sources, sources, fraction, chosen, segments.length) & ~few
        method = "time" if few.all() else method
    else:
        groups: dict[object, int] = {}
        units = segments.each(lambda x: groups.setdefault(x.group, len(groups)))
        held, few = _shuffled(segments, units, sources, fraction, config.seed)

    # Of too few recordings, the end of each is held out, if a window fits on each side of a gap of one window.
    first, end = np.full(units.max() + 1, NEVER), np.zeros(units.max() + 1, np.int64)
    np.minimum.at(first, units, segments.start)
    np.maximum.at(end, units, segments.end)
    cut = end - np.maximum(window, np.round(fraction * (end - first)).astype(np.int64))
    cut = np.where(few & (cut - first >= 2 * window)[units], cut[units], np.where(held, 0, NEVER))
    return segments.clipped(0, cut - window), segments.clipped(cut, NEVER), method


def _shuffled(
    segments: Segments, units: np.ndarray, sources: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to hold out whole and those to split by time, as format 1 chose them."""
    held, few = np.zeros((2, len(segments)), bool)
    examples = segments.each(lambda x: x.examples is not None)
    for unit in np.unique(units[examples]):
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(units == unit))
        held[rows[: min(max(1, round(fraction * len(rows))), len(rows) - 1)]] = True
    for rows in ((sources == source) & ~examples for source in np.unique(sources)):
        sizes = np.bincount(own := _ranks(units[rows]), segments.length[rows])
        room, taken = sizes.sum() * max(0.25, min(2 * fraction, (1 + fraction) / 2)), list[int]()
        few[rows] = too_few = len(sizes) < FEWEST_RECORDINGS
        for unit in [] if too_few else np.random.default_rng(seed).permutation(len(sizes)).tolist():
            if len(taken) < max(1, round(fraction * len(sizes))) and sizes[unit] <= room:
                taken.append(unit)
                room -= sizes[unit]
        held[rows] = np.isin(own, taken)
    return held, few


class Origins(NamedTuple):
    """For each row of a Dataset: a hash of its recording, and the samples at which its clip and its window start."""

    recordings: np.ndarray
    clips: np.ndarray
    starts: np.ndarray


def split_rows(
    strata: np.ndarray,
    classes: np.ndarray,
    names: Any,
    origins: Origins | None,
    window: int,
    fraction: float,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows to train on and to hold out. A row that would share samples with both is in neither.

    `names` is an array with the name of each row's class, for warnings.
    """
    if origins is None:
        held = _hold_out(generator.permutation(len(strata)).argsort(), strata, classes, fraction)
        return ~held, held
    salt = int(generator.integers(1 << 64, dtype=np.uint64))
    recordings, chosen = _drawn(origins.recordings, salt, fraction)
    held = _on_both_sides(_hold_out(recordings, strata, classes, fraction, chosen), recordings, classes)
    if not (few := _one_sided(held, classes)[classes]).any():
        return ~held, held

    clips = _drawn((origins.recordings + origins.clips.astype(np.uint64))[few], salt, fraction)[0]
    starts = recordings * (origins.starts.max() + window) + origins.starts  # with the recordings end to end
    held[few] = _on_both_sides(_hold_out(clips, strata[few], classes[few], fraction), clips, classes[few])
    if (fewer := _one_sided(held, classes)[classes]).any():
        held[fewer] = _hold_out(_ranks(-starts[fewer]), classes[fewer], classes[fewer], fraction)
    held, touching = _apart(held, starts, window, classes, fraction)

    untested = ((np.bincount(classes, held) == 0) & (np.bincount(classes) > 1))[classes]
    for rows, text in (few & held, FEW_RECORDINGS), (untested, ALL_OVERLAP):
        if rows.any():
            warnings.warn(text.format(listed(dict.fromkeys(names[rows]))), RecordingWarning, 3)
    return ~touching, held


def _drawn(hashes: np.ndarray, salt: int, fraction: float) -> tuple[np.ndarray, int]:
    """Return units in the order of a uniform draw for each hash, and how many of them drew under `fraction`."""
    draws, units = np.unique(hashes.astype(np.uint64) * np.uint64(salt | 1), return_inverse=True)
    return units, int(np.searchsorted(draws / 2.0**64, fraction))


def _hold_out(
    units: np.ndarray,
    strata: np.ndarray,
    classes: np.ndarray,
    fraction: float,
    chosen: int | None = None,
    lengths: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of about `fraction` of each stratum: at least one unit, and never all.

    With `chosen`, that many of the first units are held out, whatever the others are, unless they are most of a
    stratum. Without it, as many as come nearest to `fraction` of the rows.
    """
    strata = np.where(_unit_counts(units, strata) > 1, strata, strata.max() + 1 + classes)  # lone ones pool by class
    count, sizes = strata.max() + 1, np.bincount(units, lengths)
    homes = np.full(len(sizes), NEVER)  # a unit of several strata counts for its rarest
    np.minimum.at(homes, units, _unit_counts(units, strata) * count + strata)
    homes %= count
    totals = np.bincount(homes, sizes)[homes]
    targets = np.floor(fraction * totals + 1e-9)  # 0.29 * 100 is just under 29
    most = 1.5 * targets if chosen is None else (1 + fraction) / 2 * totals
    through = _running_totals(sizes, homes, np.where(sizes > most, sizes, 0))  # the too large go last
    wanted = through - sizes / 2 < targets if chosen is None else (np.arange(len(sizes)) < chosen) & (through <= most)
    return ((wanted | (through == sizes)) & (through < totals))[units]


def _on_both_sides(held: np.ndarray, units: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Where a class is on one side only, move one of its units across, unless another class would lose a side."""
    if not _one_sided(held, classes).any():
        return held
    side, (unit_of, class_of) = np.bincount(units, held) > 0, _pairs(units, classes)
    lacking = _one_sided(side[unit_of], class_of)
    for code in np.flatnonzero(lacking & (np.bincount(class_of) > 1)):
        for unit in unit_of[class_of == code] if lacking[code] else ():
            after = _one_sided(side[unit_of] ^ (unit_of == unit), class_of)
            if not (after & ~lacking).any():
                side[unit], lacking = not side[unit], after
                break
    return side[units]


def _apart(
    held: np.ndarray, starts: np.ndarray, window: int, classes: np.ndarray, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to hold out, and all that share samples with them.

    Where annotations overlap, the held-out windows win, unless that leaves nothing of a class to train on.
    """

    def touching(rows: np.ndarray) -> np.ndarray:
        taken = np.sort(starts[rows])
        return np.searchsorted(taken, starts + window) > np.searchsorted(taken, starts - window, side="right")

    starved = (np.bincount(classes, ~touching(held)) == 0)[classes]
    held = held & ~touching(starved & ~held)
    if (lacking := (np.bincount(classes, held) == 0)[classes]).any():
        # Each class keeps one window to train on, out of the way if it can. The lacking hold out their last free ones.
        order = np.lexsort((starts, touching(lacking) & ~lacking, touching(held)))
        free = lacking & ~touching(order[np.unique(classes[order], return_index=True)[1]])
        from_end = _running_totals(free.astype(int), classes, -starts)
        held |= free & (from_end <= (fraction * np.bincount(classes)).clip(1)[classes])
    return held, touching(held)


def _running_totals(values: np.ndarray, groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each value plus those before it in its group, in the order of `keys`."""
    order, totals, sums = np.lexsort((keys, groups)), np.bincount(groups, values), np.empty(len(values))
    sums[order] = values[order].cumsum()
    return sums - (totals.cumsum() - totals)[groups]


def _pairs(units: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit and the stratum of each pair that occurs, in the order of the units."""
    keys = np.sort(units * (count := strata.max() + 1) + strata)
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], count)


def _unit_counts(units: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return for each row the number of units in its stratum."""
    return np.bincount(_pairs(units, strata)[1])[strata]


def _one_sided(held: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return for each class whether none of it is held out, or all."""
    counts = np.bincount(classes, held)
    return (counts == 0) | (counts == np.bincount(classes))


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
