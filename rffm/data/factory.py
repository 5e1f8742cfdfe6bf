"""A RadioML data set, split for training."""

from pathlib import Path

from rffm.data.columns import MODULATION, SNR
from rffm.data.converters import CLASSES, load_radioml
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, check_fraction, listed


def build_dataset(
    dataset_name: str,
    test_pct: float = 0.3,
    val_pct: float = 0.05,
    path: str | Path | None = None,
    seed: int | None = 0,
) -> tuple[Dataset, Dataset, Dataset, Encoder]:
    """Return training, validation and test sets that share no example, and their encoder.

    Of each modulation at each SNR, `test_pct` is for testing, and `val_pct` of the others for validation.
    """
    if (name := str(dataset_name).upper()) not in CLASSES:
        raise ArgumentError(f"there is no data set named {dataset_name!r}. There are {listed(CLASSES)}")
    check_fraction("test_pct", test_pct)
    check_fraction("val_pct", val_pct)
    rest, test = load_radioml(name, path).split(test_pct, [MODULATION, SNR], seed=seed)
    training, validation = rest.split(val_pct, [MODULATION, SNR], seed=seed)
    return training, validation, test, Encoder(CLASSES[name], MODULATION)
