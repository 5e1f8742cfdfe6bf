"""Which rows of a Dataset a split holds out.

Rows are dealt in units that stay together: recordings, or where a class has too few of those its clips, or else its
windows in order of time. Units, strata and classes are arrays with a code from 0 for each row.
"""

import warnings

import numpy as np
import pandas as pd

from rffm.data.columns import CLIP, LABEL, MODULATION, OFFSET, RECORDING, column_of
from rffm.errors import ArgumentError, listed
from rffm.recordings import RecordingWarning

FEW_RECORDINGS = (
    "too few recordings to hold one out for {}: parts of one recording are on both sides of the split, so accuracy may "
    "be higher than on new recordings"
)
ALL_OVERLAP = "nothing of {} is held out, since its windows share samples with those that are needed for training"


def hold_out(
    df: pd.DataFrame, frac: float, on: list[str], window: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows that remain, and of those that are held out."""
    label = [name for name in (LABEL, MODULATION) if name in df.columns][:1] or on
    if RECORDING in df.columns:
        held, dropped = _by_origin(df, frac, on or label, label, window, generator)
    else:
        held = _deal(np.arange(len(df)), _codes(df, on), _codes(df, label), frac, generator)
        dropped = np.zeros_like(held)
    rest, part = np.flatnonzero(~held & ~dropped), np.flatnonzero(held)
    if not len(rest) or not len(part):
        raise ArgumentError(f"{len(df):,} examples are too few to split: no class has two that share no samples")
    return rest, part


def _by_origin(
    df: pd.DataFrame, frac: float, on: list[str], label: list[str], window: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to hold out, and those that cannot remain, as they would share samples with them."""
    strata, classes = _codes(df, on), _codes(df, label)
    recordings = pd.factorize(column_of(df, RECORDING))[0]
    recordings = pd.factorize(np.where(recordings < 0, -1 - np.arange(len(df)), recordings))[0]  # from no file: alone
    held = _mend(_deal(recordings, strata, classes, frac, generator), recordings, classes)
    if not (few := _one_sided(held, classes)[classes]).any():
        return held, np.zeros_like(held)

    clips, starts = _places(df, recordings, window)
    units = pd.factorize(clips[few])[0]
    held[few] = _mend(_deal(units, strata[few], classes[few], frac, generator), units, classes[few])
    if (fewer := _one_sided(held, classes)[classes]).any():
        latest_first = np.unique(-starts[fewer], return_inverse=True)[1]
        held[fewer] = _deal(latest_first, classes[fewer], classes[fewer], frac, None)
    held, dropped = _apart(held, starts, window, classes, frac)

    untested = ((np.bincount(classes, held) == 0) & (np.bincount(classes) > 1))[classes]
    for rows, text in (few & held, FEW_RECORDINGS), (untested, ALL_OVERLAP):
        if rows.any():
            names = column_of(df, label[0])[rows].unique() if label else ["the data"]
            warnings.warn(text.format(listed(names)), RecordingWarning, stacklevel=4)
    return held, dropped


def _places(df: pd.DataFrame, recordings: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each row's clip and window start, with the recordings laid end to end.

    Rows that do not say are taken to follow each other in one clip.
    """
    known = {CLIP, OFFSET} <= set(df.columns)
    clips, offsets = df[[CLIP, OFFSET]].to_numpy(float).T if known else np.full((2, len(df)), np.nan)
    offsets = np.where(np.isnan(offsets), np.arange(len(df)) * window, offsets).astype(np.int64)
    firsts = recordings * (offsets.max() + window)
    return firsts + np.nan_to_num(clips).astype(np.int64), firsts + offsets


def _apart(
    held: np.ndarray, starts: np.ndarray, window: int, classes: np.ndarray, frac: float
) -> tuple[np.ndarray, np.ndarray]:
    """Where annotations overlap, the held windows win, unless that leaves nothing of a class to train on."""

    def touching(rows: np.ndarray) -> np.ndarray:
        taken = np.sort(starts[rows])
        return np.searchsorted(taken, starts + window) > np.searchsorted(taken, starts - window, side="right")

    starved = (np.bincount(classes, ~touching(held)) == 0)[classes]
    held = held & ~touching(starved & ~held)
    if (lacking := (np.bincount(classes, held) == 0)[classes]).any():
        # Each class keeps one window to train on, out of the way if it can. The lacking hold out their last free ones.
        order = np.lexsort((starts, touching(lacking) & ~lacking, touching(held)))
        free = lacking & ~touching(order[np.unique(classes[order], return_index=True)[1]])
        from_end = pd.Series(starts[free]).groupby(classes[free]).rank("min", ascending=False).to_numpy()
        held[free] = from_end <= (frac * np.bincount(classes)).clip(1)[classes[free]]
    return held, touching(held)


def _codes(df: pd.DataFrame, columns: list[str]) -> np.ndarray:
    codes = np.zeros(len(df), np.int64)
    for name in columns:
        column, values = pd.factorize(column_of(df, name), use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column)[0]
    return codes


def _spread(units: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each row, the number of units that its stratum has."""
    count = strata.max() + 1
    return np.bincount(pd.unique(units * count + strata) % count)[strata]


def _deal(
    units: np.ndarray, strata: np.ndarray, classes: np.ndarray, frac: float, generator: np.random.Generator | None
) -> np.ndarray:
    """Hold out about `frac` of each stratum's rows: at least one unit and never all, at random or else in order."""
    strata = np.where(_spread(units, strata) > 1, strata, strata.max() + 1 + classes)  # lone ones pool by class
    count, sizes = strata.max() + 1, np.bincount(units)
    homes = np.full(len(sizes), np.iinfo(np.int64).max)  # a unit of several strata counts for its rarest
    np.minimum.at(homes, units, _spread(units, strata) * count + strata)
    homes %= count
    targets = np.floor(frac * np.bincount(homes, sizes) + 1e-9)[homes]  # 0.29 * 100 is just under 29

    order = generator.permutation(len(sizes)) if generator else np.arange(len(sizes))
    order = order[np.argsort(np.where(sizes > 1.5 * targets, sizes, 0)[order], kind="stable")]  # the too large go last
    queues = pd.Series(sizes[order]).groupby(homes[order])
    through = np.empty_like(sizes)  # the rows of a stratum up to and with each unit
    through[order] = queues.cumsum()
    wanted = (through == sizes) | (through - sizes / 2 < targets)
    return (wanted & (through < np.bincount(homes, sizes)[homes]))[units]


def _one_sided(held: np.ndarray, classes: np.ndarray) -> np.ndarray:
    counts = np.bincount(classes, held)
    return (counts == 0) | (counts == np.bincount(classes))


def _mend(held: np.ndarray, units: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Where a class is on one side only, move one of its units across, unless another class would lose a side."""
    if not _one_sided(held, classes).any():
        return held
    side, count = np.bincount(units, held) > 0, classes.max() + 1
    unit_of, class_of = np.divmod(pd.unique(units * count + classes), count)  # each pair once, however many its rows
    lacking = _one_sided(side[unit_of], class_of)
    for code in np.flatnonzero(lacking & (np.bincount(class_of) > 1)):
        for unit in unit_of[class_of == code] if lacking[code] else ():
            after = _one_sided(side[unit_of] ^ (unit_of == unit), class_of)
            if not (after & ~lacking).any():
                side[unit], lacking = not side[unit], after
                break
    return side[units]
