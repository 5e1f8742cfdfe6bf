"""Datasets from files, and their splits."""

import pickle
import shutil
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import torch

import rffm
from rffm.config.impairments import CHANNEL
from rffm.data import Dataset, build_dataset, contents, converters, generate_dataset, load_labelled, stored
from rffm.data.generated import write_labelled
from rffm.errors import ArgumentError
from rffm.nn.eval import evaluate
from rffm.nn.train import build_trainer
from rffm.recordings import RecordingWarning
from tests.package.nn.small import Linear
from tests.package.recordings import writers

pytestmark = pytest.mark.filterwarnings("error::rffm.recordings.RecordingWarning")


def ramp(length, first=0):
    """Sample n is n - nj, counted from `first`."""
    return ((first + np.arange(length)) * (1 - 1j)).astype("<c8").tobytes()


def files(root, lengths):
    """File k starts at 1000 k, so that a window's first value tells where it is from."""
    for number, (name, length) in enumerate(lengths.items()):
        (path := root / f"{name}.cf32").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(ramp(length, 1000 * number))
    return root


def annotated(stem, notes, length=256, captures=(), first=0, **fields):
    stem.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"sample_start": s, "sample_count": n, "label": label} | dict(*more) for s, n, label, *more in notes]
    return writers.write_sigmf(stem, ramp(length, first), captures, rows, datatype="cf32_le", **fields)


def firsts(data):
    return data.signals(slice(None))[:, 0, 0, 0].int().tolist()


def samples(data):
    return set(data.signals(slice(None))[:, 0, 0].flatten().tolist())


def rows(data, *columns):
    return list(data.df[list(columns)].itertuples(index=False, name=None))


def test_class_folders(tmp_path):
    files(tmp_path, {"10/a_250k": 40, "2/deep/b": 16, "Tu\u0308r/c": 16, ".git/d": 16, "__MACOSX/2/._b": 16})
    (tmp_path / "2/.DS_Store").write_text("x")
    (tmp_path / "README.md").write_text("x")
    (tmp_path / "2/again.cf32").symlink_to(tmp_path / "2/deep/b.cf32")
    with pytest.warns(RecordingWarning, match="replaces what these state.*a_250k"):
        data, le = load_labelled(tmp_path, sample_rate=1e6)
    assert (le.labels, le.label_name, data.input_samples) == (["2", "10", "Tür"], "Label", 16)
    expected = [("10", 0, 1e6), ("10", 16, 1e6), ("2", 0, 1e6), ("Tür", 0, 1e6)]
    assert (rows(data, "Label", "Offset", "SampleRate"), firsts(data)) == (expected, [0, 16, 1000, 2000])
    assert data.df.File[0] == str(tmp_path / "10/a_250k.cf32")
    assert load_labelled(tmp_path)[0].df.SampleRate.isna().sum() == 2


def test_windows_of_mixed_formats_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_SAMPLES", 7 * 16)
    for name in "ab":
        (tmp_path / name).mkdir()
    writers.write(tmp_path / "a/x.bin", writers.PAIRS.astype("i1").tobytes())
    writers.write(tmp_path / "a/y.npy", writers.npy(writers.SAMPLES))
    writers.write(tmp_path / "b/z.wav", writers.riff(writers.fmt(), writers.chunk(b"data", writers.INT16)))
    order = np.random.default_rng(0).integers(12, size=40)
    expected = torch.tensor(writers.PAIRS / 128).float().reshape(4, 1, 16, 2).transpose(2, 3)[order % 4]
    assert torch.equal(load_labelled(tmp_path, 16, "ci8")[0].signals(order), expected)


def test_what_is_left_out_is_said(tmp_path):
    files(tmp_path, {"a/x": 32, "a/y": 8, "a/z": 8, "b/x": 32, "loose": 32})
    (tmp_path / "empty").mkdir()
    with pytest.warns(RecordingWarning) as caught:
        data, le = load_labelled(tmp_path, 16)
    assert (len(data), le.labels) == (4, ["a", "b"])
    ends = "are no classes: empty", "are left out: loose.cf32", "2 of 4 clips are shorter than a window of 16"
    assert all(end in str(warning.message) for end, warning in zip(ends, caught, strict=True))


@pytest.mark.parametrize(
    ("lengths", "window"), [([2000] * 4, 1024), ([10, 50, 50, 90], 50), ([90, 90, 90, 20], 20), ([10, 20, 31, 90], 25)]
)
def test_the_default_window(lengths, window, tmp_path):
    files(tmp_path, dict(zip(["a/x", "a/y", "a/z", "b/x"], lengths, strict=True)))
    with warnings.catch_warnings(action="ignore"):
        assert load_labelled(tmp_path)[0].input_samples == window


def test_a_class_that_shrinks_the_window_is_named(tmp_path):
    with pytest.warns(RecordingWarning, match="window is 3 samples and not 64, to fit stray's clips"):
        load_labelled(annotated(tmp_path / "x", [(0, 64, "a"), (64, 64, "b"), (128, 3, "stray")]))


def test_the_parts_of_a_split_are_not_taken_for_classes(tmp_path):
    files(tmp_path, {"Train/a/x": 16, "Train/b/x": 16, "test/a/x": 16, "test/b/x": 16})
    with pytest.raises(rffm.RecordingError, match="Train, test look like the parts of a split"):
        load_labelled(tmp_path)
    assert load_labelled(tmp_path, labels="folders")[1].labels == ["Train", "test"]


def test_refusals(tmp_path):
    with pytest.raises(rffm.RecordingError, match="no capture is in this folder"):
        load_labelled(tmp_path)
    files(tmp_path, {"a/x": 32, "b/x": 8})
    for path, arguments, message in [
        (tmp_path, {"window": 16}, "every clip of b is shorter than a window of 16 .* 8 or less"),
        (tmp_path / "a", {}, "nothing in it has a label"),
        (tmp_path / "a", {"labels": "folders"}, "no class folder"),
        (tmp_path / "absent", {}, "absent: No such file"),
        (tmp_path, {"window": 0}, "window must be"),
        (tmp_path, {"sample_rate": 0}, "sample_rate must be"),
        (tmp_path, {"labels": "names"}, "labels must be"),
    ]:
        with pytest.raises(rffm.RffmError, match=message):
            load_labelled(path, **arguments)
    (tmp_path / "b/link.cf32").symlink_to(tmp_path / "a/x.cf32")
    with pytest.raises(rffm.RecordingError, match="one file, in two classes"):
        load_labelled(tmp_path)


def test_a_bad_sample_is_named_with_its_file(tmp_path):
    data, _ = load_labelled(files(tmp_path, {"a/x": 32}), 16)
    (tmp_path / "a/x.cf32").write_bytes(ramp(20) + np.complex64(np.nan).tobytes() + ramp(11))
    with pytest.raises(rffm.RecordingError, match=r"x\.cf32: sample 20 is NaN"):
        data.signals([0, 1])


def test_annotations_are_tiled_without_crossing_a_retune(tmp_path):
    notes = [(4, 60, "b", {"rffm:snr_db": 3.5, "lab:radio": "x", "lab:taps": [1]}), (100, 20, "a"), (110, 26, "a")]
    path = annotated(tmp_path / "x", [*notes, (200, 50, None)], captures=[{"sample_start": 0}, {"sample_start": 30}])
    data, le = load_labelled(path, 16)
    assert rows(data, "Label", "Offset") == [("b", 4), ("b", 30), ("b", 46), ("a", 100), ("a", 120)]
    assert (firsts(data), le.labels) == (data.df.Offset.tolist(), ["a", "b"])
    assert (rows(data, "SNR", "lab:radio")[0], data.df.SNR.isna().sum()) == ((3.5, "x"), 2)
    assert "lab:taps" not in data.columns


def test_folders_win_where_each_has_one_label(tmp_path):
    annotated(tmp_path / "wifi/x", [(0, 16, "packet")], 64)
    annotated(tmp_path / "lora/x", [(32, 16, "LoRa")], 64, first=64)
    with pytest.warns(RecordingWarning, match="folders give the classes.*: packet$"):
        data, _ = load_labelled(tmp_path, 16)
    assert rows(data, "Label", "Offset") == [("lora", 32), *(("wifi", start) for start in range(0, 64, 16))]
    assert load_labelled(tmp_path, labels="annotations")[1].labels == ["LoRa", "packet"]


def test_annotations_win_where_a_folder_has_several_labels(tmp_path):
    for first, day in enumerate(["monday", "tuesday"]):
        annotated(tmp_path / day / "x", [(0, 16, "a"), (16, 16, "b")], first=first)
    files(tmp_path, {"monday/bare": 16})
    with pytest.warns(RecordingWarning, match="annotations give"), pytest.warns(match="have no labels.*bare"):
        assert load_labelled(tmp_path)[1].labels == ["a", "b"]
    assert load_labelled(tmp_path, 16, labels="folders")[1].labels == ["monday", "tuesday"]


def test_synth_writes_what_the_generator_gives_and_splits_by_file(tmp_path):
    write_labelled(tmp_path, ["QPSK", "FM"], [0, 10], 4, 32, 7, CHANNEL)
    (read, _), (made, le) = load_labelled(tmp_path), generate_dataset(["QPSK", "FM"], [0, 10], 4, 32, seed=7)
    assert (made.columns, le.labels) == (["I", "Q", "Modulation", "SNR"], ["QPSK", "FM"])
    ordered = read.df.rename(columns={"Label": "Modulation"}).sort_values(
        ["Modulation", "SNR"], ascending=[False, True]
    )
    assert Dataset(ordered[made.columns].reset_index(drop=True)) == made
    rest, part = read.split(0.25, ["Label", "SNR"])
    assert (len(part), set(part.df.File) & set(rest.df.File)) == (4 * part.df.File.nunique(), set())


def test_samples_follow_their_rows_through_pandas(tmp_path):
    data, le = load_labelled(files(tmp_path, {"a/x": 32, "b/x": 32}), 16)
    df = data.df
    assert (df.iloc[1]["Q"][0], np.stack(df.I).shape, df.I.apply(len).tolist()) == (-16, (4, 16), [16] * 4)
    assert "1016" in df.to_string() and df.equals(df.copy())
    assert Dataset(pickle.loads(pickle.dumps(df))) == data == data.in_memory()
    data = Dataset(df := df.sort_values(["Offset", "Label"], ascending=False))
    assert (firsts(data), data.labels(le).tolist()) == ([1016, 16, 1000, 0], [1, 0, 1, 0])
    other = load_labelled(files(tmp_path / "more", {"c/x": 16, "c/y": 16}))[0]
    assert firsts(other + data) == firsts(other.in_memory() + data) == [0, 1000, 1016, 16, 1000, 0]
    df["I"], df["Q"] = df["Q"], -df["I"] * 2
    assert data.signals([0])[0, 0, :, 0].tolist() == [-1016, -2032]


def test_an_edit_of_stored_samples_is_never_lost_silently(tmp_path):
    data, _ = load_labelled(files(tmp_path, {"a/x": 32}), 16)
    with pytest.raises(ValueError, match="read-only"):
        data.df["I"][0][:] = 5
    with pytest.raises(ArgumentError, match="in_memory"):
        data.df["I"].array[0] = np.ones(16)
    with pytest.raises(ArgumentError, match="no samples"):
        Dataset(data.df.reindex([0, 9])).signals([1])
    held = data.in_memory()
    held.df["I"][0][:] = 5
    assert (firsts(held), firsts(data)) == ([5, 16], [0, 16])


@pytest.mark.parametrize("on", [None, "Label", ["Label", "Recording"]])
def test_a_split_parts_no_recording(on, tmp_path):
    lengths = {f"a/{n}": 64 for n in range(8)} | {"b/huge": 960, "b/0": 32, "b/1": 32, "c/0": 64, "c/1": 64}
    data, _ = load_labelled(files(tmp_path, lengths), 16)
    data += Dataset.from_numpy(np.ones((4, 2, 16)), Label="d")  # from no file, so each is a recording
    splits = [data.split(0.25, on, seed=seed) for seed in range(5)]
    for rest, part in splits:
        assert not set(rest.df.Recording.dropna()) & set(part.df.Recording.dropna())
        counts = part.get_examples_per_class("Label")
        assert (counts.keys(), counts["c"], len(rest + part)) == (set("abcd"), 4, len(data))
        assert counts["a"] <= 20 and counts["b"] <= 4  # never most of a class
    assert len({frozenset(firsts(part)) for _, part in splits}) > 1


def test_a_new_recording_moves_no_old_one_into_the_held_out_set(tmp_path):
    data, _ = load_labelled(files(tmp_path, {f"{'ab'[n % 2]}/{n}": 16 for n in range(80)}))
    order, trained = np.argsort(firsts(data)), set()
    for count in range(20, 81, 4):
        rest, part = data.select(order[:count]).split(0.2, seed=0)
        assert set(part.df.Label) == {"a", "b"} and not trained & set(part.df.File)
        trained |= set(rest.df.File)
    assert len(part) == pytest.approx(16, abs=7)


def test_copies_stay_together_and_in_one_class(tmp_path):
    files(tmp_path, {f"{'ab'[n % 2]}/{n}": 16 if n > 1 else 70_000 for n in range(12)})
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    data, _ = load_labelled(tmp_path, 16)
    assert (data.df.groupby("Recording").File.nunique() == 2).all()
    for seed in range(3):
        rest, part = (side.df.File.str.replace(" (1)", "") for side in data.split(0.3, seed=seed))
        assert not set(rest) & set(part)
    copy = np.fromfile(tmp_path / "a/0.cf32", "<c8")
    copy[17_000] = 0  # between the hashed stretches
    copy.tofile(tmp_path / "b/near.cf32")
    load_labelled(tmp_path, 16)
    shutil.copy(tmp_path / "a/0.cf32", tmp_path / "b/copy.cf32")
    with pytest.raises(rffm.RecordingError, match=r"a/0 \(1\)\.cf32 and .*b/copy\.cf32 hold the same samples"):
        load_labelled(tmp_path, 16)


def test_squelched_captures_are_told_apart(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(3):
        np.pad(np.full(64, number + 1, "i1"), (50_000, 200_000)).tofile(tmp_path / f"a/{number}.cs8")
    assert load_labelled(tmp_path)[0].df.Recording.nunique() == 3


def test_recordings_of_several_classes_leave_each_on_both_sides(tmp_path):
    for first, name in enumerate(["ab", "ac", "bc", "cd", "bd", "cde", "ce"]):
        annotated(tmp_path / name, [(16 * n, 16, label) for n, label in enumerate(name)], first=first)
    data, le = load_labelled(tmp_path)
    for seed in range(10):
        rest, part = data.split(0.3, seed=seed)
        assert set(rest.df.Label) == set(part.df.Label) == set(le.labels)
        assert not set(rest.df.File) & set(part.df.File)


def test_a_class_with_one_recording_is_split_by_time(tmp_path):
    data, _ = load_labelled(files(tmp_path, {"a/x": 128, "b/x": 32, "b/y": 32, "c/x": 16}), 16)
    with pytest.warns(RecordingWarning, match="too few recordings to hold one out for a:"):
        rest, part = data.split(0.25, seed=0)
    assert sorted(firsts(part)) in ([96, 112, 1000, 1016], [96, 112, 2000, 2016])
    assert len(rest) == 9


def test_the_channels_of_one_capture_are_cut_at_one_time(tmp_path):
    data, _ = load_labelled(annotated(tmp_path / "x", [(0, 64, "a")], 128, num_channels=2), 16)
    with pytest.warns(RecordingWarning, match="too few"):
        assert data.split(0.25)[1].df.Offset.tolist() == [48, 48]


def test_one_annotated_file_is_split_by_annotation(tmp_path):
    data, _ = load_labelled(annotated(tmp_path / "x", [(32 * n, 32, "ab"[n % 2]) for n in range(8)]), 16)
    with pytest.warns(RecordingWarning, match="too few"):
        rest, part = data.split(0.25)
    assert (part.get_examples_per_class("Label"), set(rest.df.Clip) & set(part.df.Clip)) == ({"a": 2, "b": 2}, set())


def test_overlapping_annotations_put_no_sample_on_both_sides(tmp_path):
    with pytest.warns(RecordingWarning, match="4 annotations overlap"):
        data, _ = load_labelled(
            annotated(tmp_path / "x", [(0, 256, "a"), *((5 + 60 * n, 16, "b") for n in range(4))]), 16
        )
    for seed in range(5):
        with pytest.warns(RecordingWarning, match="too few"):
            rest, part = data.split(0.25, seed=seed)
        assert not samples(rest) & samples(part)
        assert set(rest.df.Label) == set(part.df.Label) == {"a", "b"}


def test_a_class_inside_the_held_part_of_another_is_still_trained_on(tmp_path):
    with pytest.warns(RecordingWarning):
        rest, part = load_labelled(annotated(tmp_path / "x", [(0, 256, "a"), (200, 16, "b")]), 16)[0].split(0.25)
    assert (set(rest.df.Label), sorted(firsts(part)), samples(rest) & samples(part)) == ({"a", "b"}, [224, 240], set())


def test_a_class_that_overlaps_the_training_windows_of_another_is_still_tested(tmp_path):
    with pytest.warns(RecordingWarning):
        rest, part = load_labelled(annotated(tmp_path / "x", [(0, 80, "a"), (56, 32, "b"), (40, 32, "c")]), 16)[
            0
        ].split(0.2)
    assert set(rest.df.Label) == set(part.df.Label) == {"a", "b", "c"} and not samples(rest) & samples(part)


def test_a_class_that_cannot_be_held_out_is_named(tmp_path):
    with pytest.warns(RecordingWarning, match="overlap"):
        data, _ = load_labelled(annotated(tmp_path / "x", [(0, 256, "a"), (0, 32, "b"), (8, 16, "c")]), 16)
    with pytest.warns(RecordingWarning, match="too few"), pytest.warns(match="nothing of b is held out"):
        assert set(data.split(0.25)[1].df.Label) == {"a"}


def test_a_column_of_recordings_is_enough_to_keep_them_whole():
    names = [f"take {n // 4}" for n in range(32)]
    data = Dataset.from_numpy(np.ones((32, 2, 4)), Label=["a"] * 16 + ["b"] * 16, Recording=names)
    rest, part = data.split(0.25)
    assert (set(part.df.Label), set(rest.df.Recording) & set(part.df.Recording)) == ({"a", "b"}, set())
    with pytest.warns(RecordingWarning, match="too few"):
        assert data.select(range(4)).split(0.25)[1].df.index.tolist() == [3]


@pytest.fixture
def radioml(tmp_path):
    """Forty examples of each class at each SNR, each of which holds its own number."""
    x = np.arange(160, dtype="f4").repeat(2 * 16).reshape(4, 40, 2, 16)
    keys = [(name, snr) for name in ("AM-SSB", "WBFM") for snr in (-2, 8)]
    return writers.write(tmp_path / "a.pkl", writers.python2_pickle(dict(zip(keys, x, strict=True))))


def test_build_dataset_keeps_the_test_set_out_of_training(radioml):
    *sets, le = build_dataset("rml2016.10a", 0.25, 0.1, radioml)
    assert sorted(number for data in sets for number in firsts(data)) == list(range(160))
    assert [data.df.value_counts(["Modulation", "SNR"]).tolist() for data in sets] == [[27] * 4, [3] * 4, [10] * 4]
    assert " ".join(le.labels) == "WBFM AM-DSB AM-SSB CPFSK GFSK PAM4 BPSK QPSK 8PSK QAM16 QAM64"
    assert sets[2].labels(le).tolist() == [2 if number < 80 else 0 for number in firsts(sets[2])]
    again, other = (build_dataset("RML2016.10A", 0.25, 0.1, radioml, **seed)[2] for seed in ({}, {"seed": 1}))
    assert sets[2] == again != other


def test_a_labelled_array_is_no_radioml_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(32).reshape(4, 8) * 1j, labels=[10, 2, 2, 10])
    data, le = load_labelled(tmp_path / "a.npz")
    assert (le.labels, le.label_name, data.input_samples, "SNR" in data.columns) == (["2", "10"], "Label", 8, False)


def test_the_converters(radioml, tmp_path):
    data = converters.load_RML201610A_dataset(radioml)
    data.df["I"][0][:] = 7  # it is in memory
    assert (data.columns, firsts(data)[:2], data.df.SNR.dtype) == (["I", "Q", "Modulation", "SNR"], [7, 1], np.int64)
    small = writers.write(tmp_path / "b.dat", writers.python2_pickle(writers.radioml2016()))
    assert converters.load_RML201610B_dataset(small).get_examples_per_class() == {"BPSK": 3, "QPSK": 1}
    data = converters.load_RML201801A_dataset(writers.write_radioml2018(tmp_path / "a.h5", chunks=(2, 16, 2)))
    assert rows(data, "Modulation", "SNR") == [("OOK", -20), ("QPSK", 0), ("QPSK", 2), ("OQPSK", 30)]
    assert data.df["Q"][3].tolist() == writers.SAMPLES.imag[48:].tolist()


def test_what_build_dataset_refuses(radioml, tmp_path):
    for arguments, message in [
        (["RML2016.10A"], "downloads nothing"),
        (["RML2016.04C"], "no data set named"),
        (["RML2016.10A", 0.3, 7, radioml], "val_pct .* not 7"),
        (["RML2016.10B", 0.3, 0.1, radioml], "has no class AM-SSB"),
        (["RML2016.10A", 0.3, 0.1, files(tmp_path / "other", {"a/x": 8})], "no RadioML file"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            build_dataset(*arguments)


def test_the_tiles_of_a_radioml_example_stay_together(radioml):
    data, le = load_labelled(radioml.parent, 5)
    rest, part = data.split(0.25, seed=0)
    assert (len(data), le.label_name, samples(rest) & samples(part)) == (480, "Modulation", set())
    assert len(part) == pytest.approx(120, abs=40)


@pytest.mark.parametrize("readable", [True, False])
def test_each_example_of_a_data_set_has_its_own_hash(readable, radioml, monkeypatch):
    monkeypatch.setattr(contents, "MOST_EXAMPLE_SAMPLES", 160 * 16 - (not readable))
    other = {("WBFM", 0): np.full((1, 2, 16), 7, "f4")}
    one = load_labelled(writers.write(radioml.with_name("b.pkl"), writers.python2_pickle(other)))[0].df.Recording[0]
    hashes = load_labelled(radioml)[0].df.Recording
    assert (hashes.nunique(), hashes[7] == one) == (160, readable)


def test_radioml_2018_is_never_held_in_memory(tmp_path):
    count, length = 1536, 4096
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (count, length, 2), "f4")[-1] = 1  # 48 MiB, nearly all of it a hole
        file["Y"], file["Z"] = np.eye(24, dtype="i1")[np.arange(count) % 24], np.arange(count) // 768
    model, trainer = Linear(length, 24), build_trainer("standard", max_epochs=1, batch_size=64, gpu=False)
    trainer.make_optimizer(model)  # so that its imports are not counted
    tracemalloc.start()
    try:
        training, validation, test, le = build_dataset("RML2018.01A", path=tmp_path / "a.h5")
        trainer(model, training.select(range(64)) + validation, validation, le)
        result = evaluate(model, test, le, 64, test.df["SNR"] > 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.by("SNR")["count"].to_dict(), peak < 16 << 20) == ({1: 216}, True)
