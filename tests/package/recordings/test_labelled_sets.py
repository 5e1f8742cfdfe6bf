"""Arrays of examples with their labels, and tables of files and labels."""

import h5py
import numpy as np
import pytest
import scipy.io

import rffm
from rffm.data.classes import find_classes
from rffm.recordings import RecordingWarning, find_recordings
from tests.package.recordings.writers import INT16, PAIRS, SAMPLES, assert_holds, refused, write, write_sigmf

pytestmark = pytest.mark.filterwarnings("error")
COMPLEX, LAST = SAMPLES.reshape(4, 16), (PAIRS / 128).astype("f4").reshape(4, 16, 2)
STACKS = [COMPLEX, LAST, LAST.transpose(0, 2, 1).copy(), LAST.transpose(0, 2, 1)[:, None], COMPLEX.T, COMPLEX.T.copy()]
RADCHAR = [("index", "i8"), ("signal_type", "i8")]
NAMES = ["QPSK", "BPSK", "FM", "QPSK"]


def names_in(recording):
    return [recording.examples.classes[label] for label in recording.examples.labels]


def save(path, **arrays):
    """Returns the path to open."""
    if path.suffix == ".npy":
        for name, array in arrays.items():
            np.save(path.with_stem(name), array)
        return path.with_stem(next(iter(arrays)))
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, x in arrays.items():
                x = x.astype(h5py.string_dtype()) if (x := np.asarray(x)).dtype.kind == "U" else x
                file.create_dataset(name, data=x, compression="gzip" if path.stem == "packed" else None)
    elif path.suffix == ".npz":
        (np.savez_compressed if path.stem == "packed" else np.savez)(path, **arrays)
    else:
        scipy.io.savemat(path, arrays, do_compression=path.stem == "packed")
    return path


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz", "a.h5", "packed.h5", "a.mat", "packed.mat"])
def test_every_layout_in_every_container(name, tmp_path):
    for stack in STACKS:
        (recording,) = find_recordings(save(tmp_path / name, X=stack, y=NAMES, snr=[0, 2, 4, 6]).parent)
        assert_holds(recording)
        assert (names_in(recording), recording.examples.length) == (NAMES, 16)
        assert recording.examples.snr.tolist() == [0, 2, 4, 6]
        rffm.recordings.storage.opened.cache_clear()  # the next layout overwrites the file
        del recording


@pytest.mark.parametrize(
    ("name", "arrays", "expected"),
    [
        ("a.npz", {"labels": [10, 2, 2, 7]}, ["10", "2", "2", "7"]),
        ("a.npz", {"Y": np.eye(3)[[2, 0, 1, 2]], "classes": ["BPSK", "FM", "QPSK"]}, NAMES),
        ("a.npz", {"label_names": [b"BPSK", b"FM", b"QPSK", b"AM"], "labels": [[2.0], [0], [1], [2]]}, NAMES),
        ("a.npz", {"y": [5, 0, 1, 5], "mod": NAMES}, NAMES),
        ("a.npz", {"labels": [0, 0, 1, 1], "mod": NAMES}, ["0", "0", "1", "1"]),  # such as devices
        ("a.h5", {"labels": np.array([*enumerate([1, 0, 0, 1])], "i8,i8").astype(RADCHAR)}, ["1", "0", "0", "1"]),
        ("a.mat", {"labels": np.array(NAMES, object)}, NAMES),  # a cell array
        ("a.mat", {"y": [3, 1, 2, 3], "classNames": np.array(["BPSK", "FM", "QPSK", "AM", "X"], object)}, NAMES),
    ],
)
def test_labels_in_arrays(name, arrays, expected, tmp_path):
    recording = rffm.open_recording(save(tmp_path / name, iq=COMPLEX, **arrays))
    assert names_in(recording) == expected
    assert np.isnan(recording.examples.snr).all()


def test_matlab_7_3_with_a_cell_array(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["frames"] = COMPLEX.view([("real", "<f4"), ("imag", "<f4")])  # (16, 4) in MATLAB
        cells = [
            file.create_dataset(f"#refs#/{i}", data=np.array([[*map(ord, x)]], "u2").T) for i, x in enumerate(NAMES)
        ]
        file.create_dataset("labels", data=[[cell.ref for cell in cells]], dtype=h5py.ref_dtype)
        file["labels"].attrs["MATLAB_class"] = np.bytes_("cell")
    assert_holds(recording := rffm.open_recording(tmp_path / "a.mat"))
    assert names_in(recording) == NAMES


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a.npz", {"X": COMPLEX, "y": [0, 1, 2]}, "fits no axis"),
        ("a.npz", {"X": COMPLEX, "y_true": [0, 1, 2, 3], "y_pred": [0, 1, 2, 2]}, "may each be the labels"),
        ("a.npz", {"X": COMPLEX, "y": [0.5, 1, 2, 3]}, "no classes"),
        ("a.npz", {"X": COMPLEX, "y": np.array(NAMES, object)}, "astype"),
        ("a.npz", {"X": COMPLEX, "y": ["a", "", "a", "b"]}, "example 1 has no label"),
        ("a.npz", {"X": COMPLEX, "y": [0, 1, 2, 3], "classes": ["a", "b"]}, "beyond the 2 names"),
        ("a.mat", {"X": SAMPLES.reshape(8, 8), "y": np.arange(8)}, "which axis"),
    ],
)
def test_labels_that_cannot_be_used(name, arrays, message, tmp_path):
    refused(save(tmp_path / name, **arrays), message)


def test_examples_without_labels_are_captures(tmp_path):
    recording = rffm.open_recording(save(tmp_path / "a.npy", x=np.tile(SAMPLES, (3, 1))))
    assert (recording.examples, [capture.length for capture in recording.captures]) == (None, [64] * 3)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("metadata.csv", "index,label\n1,BPSK\n0,QPSK\n2,FM\n3,QPSK\n", "utf-8"),
        ("metadata.csv", "0,QPSK,1,1e6\n1,BPSK,0,1e6\n2,FM,2,1e6\n3,QPSK,1,1e6", "utf-8"),
        ("labels.csv", "# label\nQPSK\nBPSK\nFM\nQPSK\n", "utf-8"),  # np.savetxt
        ("labels.csv", ",0\n0,QPSK\n1,BPSK\n2,FM\n3,QPSK\n", "utf-8"),  # a pandas Series
        ("ground_truth.csv", "class\nQPSK\nBPSK\nFM\nQPSK\n", "utf-8"),
        ("labels.txt", "QPSK\nBPSK\nFM\nQPSK\n", "utf-8"),
        ("bursts_tags.csv", "idx, mode\n0, QPSK\n1, BPSK\n2, FM\n3, QPSK\n", "utf-8"),
        ("bursts.csv", ",class\n7,QPSK\n8,BPSK\n9,FM\n12,QPSK\n", "utf-8"),
        (
            "labels.csv",
            'sep=;\r\nMy set;\r\n\r\nLabel ;SNR (dB)\r\n"QPSK";1,5\r\nBPSK ;2\r\nFM;3\r\nQPSK;4\r\n;\r\n',
            "utf-8-sig",
        ),
        ("bursts_labels.tsv", "idx\tdevice\n1\tQPSK\n2\tBPSK\n3\tFM\n4\tQPSK\n", "utf-16"),
    ],
)
def test_labels_in_a_table(name, text, encoding, tmp_path):
    save(tmp_path / "a.npy", bursts=COMPLEX)
    for path in write(tmp_path / name, text.encode(encoding)), tmp_path:
        (recording,) = find_classes(path, None, None)
        assert names_in(recording) == NAMES
    np.testing.assert_equal(recording.examples.snr[0], 1.5 if "SNR" in text else np.nan)


def test_one_table_runs_through_several_arrays(tmp_path):
    save(tmp_path / "a.npy", data_0=COMPLEX[:2], data_1=COMPLEX[2:])
    table = tmp_path / "metadata.csv"
    table.write_text("index,label,sample_rate\n" + "".join(f"{i},{x},1e6\n" for i, x in enumerate(NAMES)))
    assert [(names_in(x), x.sample_rate) for x in find_recordings(tmp_path)] == [(NAMES[:2], 1e6), (NAMES[2:], 1e6)]
    for key in "", "sample_id", "Unnamed: 0":
        table.write_text(f"{key},label\n2,a\n0,b\n3,c\n1,d\n")
        refused(tmp_path / "data_0.npy", "numbers its rows out of order")
    table.write_text("label\na\nb\n")
    refused(tmp_path / "data_0.npy", "unclear which are for which")


def test_a_table_is_not_used_for_two_files(tmp_path):
    paths = [save(tmp_path / name, X=np.tile(SAMPLES, (4, 1))) for name in ("a.npz", "b.npz")]
    table = write(tmp_path / "a.csv", "\n".join(["label", *NAMES]).encode())
    assert [bool(x.examples) for x in find_recordings(paths)] == [True, False]
    table.rename(tmp_path / "labels.csv")
    refused(paths[0], "unclear which are for which")


def test_class_names_in_an_attribute(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", X=COMPLEX, y=[2, 0, 1, 2]), "r+") as file:
        file["y"].attrs["class_names"], file.attrs["modulation"] = ["BPSK", "FM", "QPSK"], "various"
    assert names_in(rffm.open_recording(tmp_path / "a.h5")) == NAMES


def test_other_arrays_do_not_block_a_set(tmp_path):
    save(tmp_path / "a.npy", X=COMPLEX, y=NAMES, frequencies=np.arange(4.0))
    with pytest.warns(RecordingWarning, match="frequencies.npy: no complex array"):
        assert [*map(names_in, find_recordings(tmp_path))] == [NAMES]


def test_the_parts_of_a_split_are_not_joined(tmp_path):
    path = save(tmp_path / "a.npz", X_train=COMPLEX[:2], y_train=NAMES[:2], X_test=COMPLEX[2:], y_test=NAMES[2:])
    with pytest.raises(rffm.RecordingError, match=r"parts of a split: test, train.*a\.npz/train"):
        find_classes(path, None, None)
    assert [names_in(x) for x in find_classes(path / "test", None, None)] == [NAMES[2:]]

    path = save(tmp_path / "b.npy", b=COMPLEX)
    (tmp_path / "b.csv").write_text("label,split\na,train\nb,test\nc,train\nd,test\n")
    (recording,) = find_classes(path / "test", None, None)
    assert_holds(recording, COMPLEX[1::2].ravel())
    assert names_in(recording) == ["b", "d"]


@pytest.fixture
def captures(tmp_path):
    for folder in "day1", "day2":
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "a.cs16", INT16)
    write_sigmf(tmp_path / "day2" / "b", INT16)
    return tmp_path


def classes_of(path):
    return {f"{x.path.parent.name}/{x.path.stem}": name for x, name in find_classes(path, None, None).items()}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nday1/a.cs16,door\nday2/a.cs16,3\nday2/b.sigmf-meta,door\n",
        "file,label,label_name,set\nday1/a.cs16,0,door,A\nday2/a.cs16,1,3,B\nB.SIGMF-DATA,0,door,B\n",
        "Datei;Klasse\nday1/a.cs16;door\nday2/a.cs16;3\nday2/b.sigmf-meta;door\n",
        "day1/a.cs16,door\nday2/a.cs16,3.0\nb,door\n",
        "\ufeffClass;Note;File name\r\ndoor;x,;day1\\a.cs16\r\n3;;C:\\set\\day2\\a.cs16\r\n\r\n door;;b.sigmf-data\r\n",
    ],
)
def test_a_table_of_files(text, captures):
    table = write(captures / "labels.csv", text.encode())
    assert classes_of(table) == classes_of(captures) == {"day1/a": "door", "day2/a": "3", "day2/b": "door"}
    assert set(find_classes(captures, None, "folders").values()) == {"day1", "day2"}


def test_other_tables_do_not_pass_for_labels(captures):
    write(captures / "checksums.csv", b"file,md5\nday1/a.cs16,ab\nday2/a.cs16,cd\n")
    write(captures / "places.csv", b"file,x,y\nday1/a.cs16,1,2\nday2/a.cs16,3,4\n")
    assert set(classes_of(captures).values()) == {"day1", "day2"}
    write(captures / "contents.csv", b"file,modulation\nday1/a.cs16,FM\nday2/a.cs16,AM\n")
    with pytest.warns(RecordingWarning, match=r"Give contents\.csv itself"):
        assert set(classes_of(captures).values()) == {"day1", "day2"}
    assert not rffm.open_recording(save(captures / "a.npy", X_test=np.tile(SAMPLES, (4, 1)), y_train=NAMES)).examples


def test_a_file_for_each_example(tmp_path):
    save(tmp_path / "7.npz", iq=SAMPLES, label="FM")
    save(tmp_path / "8.mat", frame=SAMPLES, label="AM")
    assert [x.annotations[0][:3] for x in find_classes(tmp_path, None, None)] == [(0, 64, "FM"), (0, 64, "AM")]
    write(tmp_path / "labels.csv", b"id,target\n8,1\n7,0\n")
    assert [*find_classes(tmp_path, None, None).values()] == ["0", "1"]


def test_a_table_names_what_it_leaves_out(captures):
    table = write(captures / "set.csv", b"file,label,split\nday1/a.cs16,x,train\nday2/a.cs16,y,test\n")
    with pytest.warns(RecordingWarning, match="does not list these.*b.sigmf-data"):
        assert classes_of(table / "train") == {"day1/a": "x"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"file,label\na.cs16,x\n", r"a\.cs16 \(line 2, 2 files of that name\)"),
        (b"file,label\nday3/a.cs16,x\n", "not found"),
        (b"file,label\nday1/a.cs16,x\nday2/a.cs16,\n", "line 3 of labels.csv lacks its label"),
        (b"file,label\nday1/a.cs16,x\nday1/a.cs16,y\n", "lines 2, 3 give a.cs16 different labels"),
        (b"file,label\nday1/a.cs16,Door\nday2/a.cs16,door\n", "both Door and door"),
        (b"file,label\nday1/a.cs16,T\xfcr\n", "CSV UTF-8"),
        (b'file,label,fs\nday1/a.cs16,x,"250,000"\n', "line 2 of labels.csv has '250,000'"),
        (b"file,start,length,label\nday1/a.cs16,0,9,x\nday2/a.cs16,20,9,y\n", "line 3 labels a part of a file"),
        (b"file,label\nday1/a.cs16,door, front\nday2/a.cs16,door, back\n", "line 2 of labels.csv has more cells"),
        (b'file,label\nday1/a.cs16,"x\nday2/a.cs16,y\n', "open quote"),
        (b"file,label,split\nday1/a.cs16,x,Train\nday2/a.cs16,y,Holdout\n", "parts of a split: holdout, train"),
        (b"file,gain,owner\nday1/a.cs16,1,x\n", "no column of labels"),
        (b"file,label,split\nday1/a.cs16,x,train\nday2/a.cs16,y,test\n", "parts of a split"),
    ],
)
def test_a_table_that_cannot_be_used(text, message, captures):
    with pytest.raises(rffm.RecordingError, match=message):
        find_classes(write(captures / "labels.csv", text), None, None)
