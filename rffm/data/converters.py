"""The RadioML data sets, from local files, with the columns I, Q, Modulation and SNR."""

from pathlib import Path

from rffm.data.columns import MODULATION, RAILS, SNR
from rffm.data.dataset import Dataset
from rffm.data.labelled import load_labelled
from rffm.errors import ArgumentError, listed
from rffm.recordings.hdf5 import RADIOML_2018

# 2016's classes are in rfml's order, which weights that it trained depend on.
_2016 = ("WBFM", "AM-DSB", "AM-SSB", "CPFSK", "GFSK", "PAM4", "BPSK", "QPSK", "8PSK", "QAM16", "QAM64")
CLASSES = {
    "RML2016.10A": _2016,
    "RML2016.10B": tuple(name for name in _2016 if name != "AM-SSB"),
    "RML2018.01A": RADIOML_2018,
}


def load_radioml(name: str, path: str | Path | None) -> Dataset:
    """Return the data set, whose `name` is a key of CLASSES. 2016 is read into memory, and 2018 stays in its file."""
    if path is None:
        raise ArgumentError(
            f"rffm downloads nothing: give the path of your copy of {name}, or use generate_dataset for similar signals"
        )
    data, le = load_labelled(path)
    if le.label_name != MODULATION:
        raise ArgumentError(f"{path} is no RadioML file. Read it with load_labelled")
    if foreign := [label for label in le.labels if label not in CLASSES[name]]:
        raise ArgumentError(f"{path} is not {name}, which has no class {listed(foreign)}")
    data = Dataset(data.df[[*RAILS, MODULATION, SNR]])
    return data.in_memory() if "2016" in name else data


def load_RML201610A_dataset(path: str | Path | None = None) -> Dataset:
    return load_radioml("RML2016.10A", path)


def load_RML201610B_dataset(path: str | Path | None = None) -> Dataset:
    return load_radioml("RML2016.10B", path)


def load_RML201801A_dataset(path: str | Path | None = None) -> Dataset:
    return load_radioml("RML2018.01A", path)
