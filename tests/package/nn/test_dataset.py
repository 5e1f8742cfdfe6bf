"""Encoder, DatasetBuilder and Dataset, in memory."""

import importlib

import numpy as np
import pandas as pd
import pytest
import torch

import rffm
from rffm.data import Dataset, DatasetBuilder, Encoder, generate_dataset
from rffm.errors import ArgumentError, UnknownLabelError

LE = Encoder(["QPSK", "BPSK"], "Modulation")
IQ = np.ones((2, 4))


def numbered(count=8, **columns):
    """Row n has n in I and -n in Q."""
    n = np.arange(count)
    columns = {"Modulation": np.where(n % 2, "QPSK", "BPSK"), "SNR": n // 2 % 2 * 10} | columns
    return Dataset.from_numpy(n[:, None, None] * np.array([[1.0] * 4, [-1.0] * 4]), **columns)


def numbers(data):
    return data.signals(np.arange(len(data)))[:, 0, 0, 0].int().tolist()


def test_the_long_import_paths():
    names = {
        "dataset": "Dataset",
        "dataset_builder": "DatasetBuilder",
        "encoder": "Encoder",
        "factory": "build_dataset",
    }
    for module, name in names.items():
        assert getattr(importlib.import_module(f"rffm.data.{module}"), name) is getattr(rffm.data, name)


def test_an_encoder_keeps_its_order():
    assert (LE.encode(["BPSK", "QPSK"]), LE.decode([1, 0]), len(LE)) == ([1, 0], ["BPSK", "QPSK"], 2)
    LE.labels.clear()
    assert (LE.labels, LE.label_name, str(LE)) == (["QPSK", "BPSK"], "Modulation", "QPSK: 0\nBPSK: 1")
    assert LE == Encoder(np.array(LE.labels), "Modulation") != Encoder(LE.labels[::-1], "Modulation")


def test_an_encoder_sorts_a_set_and_follows_a_table_of_indices():
    assert Encoder({"a": 1, "b": 0}, "Label").labels == ["b", "a"]
    assert Encoder({*"hgfedcba", 10, 2}, "Label").labels == [2, 10, *"abcdefgh"]


@pytest.mark.parametrize("indices", [torch.tensor([1, 0]), list(torch.tensor([1, 0])), np.array([[1], [0]])])
def test_decoding_predictions(indices):
    assert LE.decode(indices) == ["BPSK", "QPSK"]


def test_what_an_encoder_refuses():
    with pytest.raises(KeyError) as caught:
        LE.encode(["BPSK", "FM"])
    assert isinstance(caught.value, rffm.RffmError)
    assert str(caught.value) == "unknown labels: 'FM'. The known ones are 'QPSK', 'BPSK'"
    with pytest.raises(UnknownLabelError, match="indices: -1, 2"):
        LE.decode([-1, 2])
    with pytest.raises(ValueError, match="repeated: a"):
        Encoder(["a", "b", "a"], "Label")
    with pytest.raises(ArgumentError, match="give a list"):
        LE.encode("BPSK")


def test_the_builder_fills_in_defaults_and_sorts_its_columns():
    data = DatasetBuilder(defaults={"SNR": 5}).add(IQ, Z=1, Modulation="a").add(IQ, Modulation="b", SNR=0, Z=1).build()
    assert data.columns == ["I", "Q", "Modulation", "SNR", "Z"]
    assert data.metadata == {"Modulation": {"a", "b"}, "SNR": {0, 5}, "Z": {1}}


def test_the_builder_copies_a_reused_buffer():
    builder, buffer, taps = DatasetBuilder(defaults=None), np.zeros((2, 4)), [0, 0]
    for number in range(3):
        buffer[:] = taps[0] = number
        builder.add(buffer, Taps=taps, Gains=buffer[0, :2])
    data = builder.build()
    assert numbers(data) == [0, 1, 2]
    assert data.metadata == {"Taps": {(0, 0), (1, 0), (2, 0)}, "Gains": {(0, 0), (1, 1), (2, 2)}}
    assert data == builder.build()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: DatasetBuilder(n=0), "n must be"),
        (lambda: DatasetBuilder(keys=["a"], defaults={"b": 1}), "defaults name b"),
        (lambda: DatasetBuilder().add(np.ones((3, 4))), r"shape \(2, n\)"),
        (lambda: DatasetBuilder().add(np.ones(4)), r"shape \(2, n\)"),
        (lambda: DatasetBuilder().add(IQ * 1j), "must be real"),
        (lambda: DatasetBuilder(n=5).add(IQ), "has 4 samples"),
        (lambda: DatasetBuilder().add(IQ).add(IQ[:, :2]), "has 2 samples"),
        (lambda: DatasetBuilder().add(IQ, a=1).add(IQ), "lacks the metadata a"),
        (lambda: DatasetBuilder(keys=[]).add(IQ, a=1), "extra metadata a"),
        (lambda: DatasetBuilder().add(IQ, Q=1), "other names"),
        (lambda: DatasetBuilder().build(), "no examples"),
        (lambda: Dataset(pd.DataFrame({"I": []})), "columns"),
        (lambda: Dataset(pd.DataFrame({"I": [IQ[0]], "Q": [IQ[0, :2]]})).signals([0]), "same length"),
        (lambda: Dataset(pd.DataFrame({"I": [1.0], "Q": [2.0]})).signals([0]), "1-D array"),
        (lambda: Dataset.from_numpy(np.ones((3, 2, 4), complex)), r"shape \(N, 2, T\)"),
        (lambda: numbered(SNR=[1, 2]), "SNR has 2 values, for 8 examples"),
        (lambda: numbered(Q=1), "other names"),
        (lambda: Dataset(numbered().df[:0]).input_samples, "no examples"),
        (lambda: numbered() + Dataset.from_numpy(np.ones((1, 2, 5))), "4 and 5 samples"),
        (lambda: numbered().as_torch(LE, np.zeros(8, bool)), "selects no examples"),
        (lambda: numbered().as_torch(LE, np.ones(7, bool)), "each of 8 rows"),
        (lambda: numbered().as_torch(LE, np.ones(8, int)), "True or False"),
        (lambda: numbered().select(numbered(4).df.SNR > 0), "index does not match"),
        (lambda: numbered().select([]), "no examples"),
        (lambda: numbered().select([8]), "below 8"),
        (lambda: numbered().labels(Encoder(["a"], "Device")), "no column 'Device'.*Modulation, SNR"),
        (lambda: numbered().split(1), "frac must be"),
        (lambda: numbered().split(seed=-1), "seed must be"),
        (lambda: numbered().split(on="CFO"), "no column 'CFO'"),
        (lambda: numbered(2).split(on="Modulation"), "too few to split"),
        (lambda: generate_dataset(count=0), "count must be"),
        (lambda: generate_dataset(snrs=[]), "one or more SNRs"),
    ],
)
def test_bad_input_is_named(act, message):
    with pytest.raises(ArgumentError, match=message):
        act()


def test_complex_and_interleaved_samples_are_taken_without_a_copy():
    z = np.arange(12).reshape(3, 4) * (1 - 2j)
    expected = Dataset.from_numpy(np.stack([z.real, z.imag], 1))
    for x in z, torch.from_numpy(z), z.view(float).reshape(3, 4, 2):
        assert (data := Dataset.from_numpy(x)) == expected and np.shares_memory(data.df["Q"][1], z)


def test_columns_are_taken_by_position_from_any_kind_of_array():
    x, labels = torch.ones(2, 1, 2, 4), pd.Series(["QPSK", "BPSK"], [1, 0])
    data = Dataset.from_numpy(x, Modulation=labels, SNR=torch.tensor([3, 5]), Gain=np.array([[1], [2]]), Site="roof")
    assert data.df.drop(columns=["I", "Q"]).to_numpy().tolist() == [["QPSK", 3, 1, "roof"], ["BPSK", 5, 2, "roof"]]


def test_missing_values_count_as_one():
    assert len(numbered(SNR=np.nan).metadata["SNR"]) == 1


def test_arrays_and_tensors():
    data = numbered()
    x, y = data.as_numpy(LE, data.df.SNR > 0)
    assert (x.shape, x.dtype, y.tolist()) == ((4, 1, 2, 4), np.float64, [[1], [0], [1], [0]])
    assert x[:, 0, :, 0].tolist() == [[2, -2], [3, -3], [6, -6], [7, -7]]
    signals, labels = data.as_torch(LE, (data.df.SNR > 0).to_numpy()).tensors
    torch.testing.assert_close((signals, labels), (torch.tensor(x).float(), torch.tensor(y[:, 0])))
    assert (data.input_samples, data.labels(LE).dtype, data.HDF_KEY) == (4, np.int64, "Dataset")
    assert data.signals(torch.tensor([3]))[0, 0, 0, 0] == 3


def test_a_series_is_matched_by_index_and_an_array_by_position():
    whole = numbered()
    part = whole.select([7, 2, 0])
    assert numbers(part.select(whole.df.SNR > 0)) == [7, 2]
    assert numbers(part.select(np.array([False, True, True]))) == [2, 0]
    assert numbers(part.select(pd.Series([None, True, False], part.df.index, "boolean"))) == [2]


def test_edits_to_the_frame_take_effect():
    data = numbered(4)
    before = data.labels(LE).tolist(), numbers(data), data.metadata["SNR"]
    data.df.loc[0, "Modulation"] = "QPSK"
    data.df["I"] = data.df["I"] * 2
    data.df["I"][0][:] = 9
    data.df["SNR"] = 7
    assert before == ([1, 0, 1, 0], [0, 1, 2, 3], {0, 10})
    assert (data.labels(LE).tolist(), numbers(data), data.metadata["SNR"]) == ([0, 0, 1, 0], [9, 2, 4, 6], {7})


def test_equality():
    data, near, far = numbered(), numbered(), numbered()
    near.df["Q"] *= 1 + 1e-7
    far.df["Q"] *= 1.01
    assert data == near
    others = far, None, numbered(SNR=0), numbered(CFO=0), Dataset(data.df[::-1]), Dataset(data.df.iloc[:, ::-1])
    assert all(data != other for other in others)


def test_adding_keeps_the_shared_columns_and_the_index():
    both = numbered(2, CFO=1) + numbered(4)
    assert (both.columns, both.df.index.tolist()) == (["I", "Q", "Modulation", "SNR"], [0, 1, 0, 1, 2, 3])
    assert numbers(both.select(both.df.Modulation == "QPSK")) == [1, 1, 3]


def test_metadata_survives_and_is_not_shared():
    data = Dataset(numbered().df, {"Site": "roof"})
    rest, part = data.split(0.5, ["Modulation", "SNR"])
    assert part.metadata == (rest + part).metadata == {"Site": "roof", "Modulation": {"BPSK", "QPSK"}, "SNR": {0, 10}}
    numbered().metadata["Site"] = "cellar"
    assert "Site" not in numbered().metadata


def test_class_counts():
    assert numbered(4, Modulation=pd.Categorical([*"abab"], [*"abc"])).is_balanced()
    data = numbered(5)
    assert (data.get_examples_per_class(), data.get_examples_per_class("SNR")) == (
        {"BPSK": 3, "QPSK": 2},
        {0: 3, 10: 2},
    )
    assert (data.is_balanced(), data.is_balanced(margin=1), numbered().is_balanced("SNR")) == (False, True, True)


@pytest.mark.parametrize(("count", "frac", "held"), [(100, 0.29, 29), (10, 0.39, 3), (3, 0.1, 1), (2, 0.999, 1)])
def test_a_split_rounds_down_but_leaves_no_side_empty(count, frac, held):
    rest, part = numbered(count).split(frac)
    assert (len(part), sorted(numbers(rest) + numbers(part))) == (held, list(range(count)))
    assert part.df.index.tolist() == numbers(part)


def test_a_split_is_stratified_after_the_mask():
    data = numbered(80)
    assert data.split(0.25, ["Modulation", "SNR"])[1].df.value_counts(["Modulation", "SNR"]).tolist() == [5] * 4
    rest, part = data.split(0.3, "Modulation", data.df.SNR > 0)
    assert (len(rest), part.get_examples_per_class()) == (28, {"BPSK": 6, "QPSK": 6})
    assert (rest + part).metadata["SNR"] == {10}


def test_a_split_on_values_that_never_repeat_falls_back_to_the_classes():
    assert numbered(20, SNR=np.arange(20)).split(0.3, "SNR")[1].get_examples_per_class() == {"BPSK": 3, "QPSK": 3}


def test_a_split_follows_its_seed_or_else_numpy():
    data = numbered(40)
    assert data.split(seed=1) == data.split(seed=1) != data.split(seed=2)
    np.random.seed(0)
    first, second = data.split(), data.split()
    np.random.seed(0)
    assert data.split() == first != second


def test_a_sample_that_is_not_finite_is_named():
    data = numbered()
    data.df["Q"][5][1] = 1e300  # too large for float32
    with pytest.raises(rffm.NonFiniteError, match="example with index 5"):
        data.select([4, 5]).as_torch(LE)
