"""Small files of each format, written from their layouts and without rffm."""

import io
import json
import pickle
import struct
import tarfile

import h5py
import numpy as np
import pytest

import rffm

PAIRS = np.random.default_rng(0).integers(-100, 100, (64, 2))
SAMPLES = ((PAIRS[:, 0] + 1j * PAIRS[:, 1]) / 128).astype(np.complex64)  # exact in every type
INT16 = (PAIRS * 256).astype("<i2").tobytes()


def write(path, data):
    path.write_bytes(data)
    return path


def refused(path, message, **arguments):
    with pytest.raises(rffm.RecordingError, match=f"{path.name}: .*{message}"):
        rffm.open_recording(path, **arguments).read()


def assert_holds(recording, samples=SAMPLES):
    """Whole, and in spans that start and end everywhere."""
    assert len(recording) == len(samples)
    np.testing.assert_array_equal(recording.read(), samples, strict=True)
    for start in range(0, len(samples) + 1, 4):
        count = min(start % 23, len(samples) - start)
        stored = recording.stored(start, count)
        assert (stored.shape, stored.dtype) == ((count, 2), recording.datatype.component)
        np.testing.assert_array_equal(recording.read(start, count), samples[start : start + count])


def sigmf_meta(captures=(), annotations=(), **fields):
    def core(values):
        return {key if ":" in key else f"core:{key}": value for key, value in values.items()}

    info = core({"datatype": "ci8", "version": "1.0.0"} | fields)
    metadata = {"global": info, "captures": [*map(core, captures)], "annotations": [*map(core, annotations)]}
    return json.dumps(metadata).encode()


def write_sigmf(stem, data, captures=(), annotations=(), **fields):
    write(stem.with_name(fields.get("dataset", f"{stem.name}.sigmf-data")), data)
    return write(stem.with_suffix(".sigmf-meta"), sigmf_meta(captures, annotations, **fields))


def tar(members, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def chunk(name, body, size=None):
    return name + struct.pack("<I", len(body) if size is None else size) + body + bytes(len(body) % 2)


def fmt(bits=16, tag=1, channels=2, extensible=False):
    frame = channels * bits // 8
    body = struct.pack("<HHIIHH", 0xFFFE if extensible else tag, channels, 48000, 48000 * frame, frame, bits)
    return chunk(b"fmt ", body + struct.pack("<HHIH14x", 22, bits, 3, tag) * extensible)


def riff(*chunks, magic=b"RIFF"):
    return chunk(magic, b"WAVE" + b"".join(chunks))


def blue(data, form=b"CF", head="<", body="<", kind=1000, units=1, frequency=None, detached=False):
    header, orders = bytearray(512), {"<": b"EEEI", ">": b"IEEE"}
    keywords = struct.pack(f"{head}ihbc", 16, 13, 4, b"A") + b"abcNOTE\0"
    if frequency is not None:
        keywords += struct.pack(f"{head}ihbcd", 24, 16, 7, b"D", frequency) + b"RF_FREQ\0"
    inside = b"" if detached else data + bytes(-len(data) % 512)
    header[:12] = b"BLUE" + orders[head] + orders[body]
    layout = (detached, 1 + len(inside) // 512, len(keywords), 0 if detached else 512, len(data), kind, form)
    struct.pack_into(f"{head}i8xiiddi2s", header, 12, *layout)
    struct.pack_into(f"{head}di", header, 264, 2**-20, units)
    return bytes(header) + inside + keywords


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_mat73(path, variables, **options):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            pairs = values.astype("<c16").view([("real", "<f8"), ("imag", "<f8")])
            file.create_dataset(name, data=pairs, **options)
        file["fs"] = [[1e6]]
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.0 MAT-file")
    return path


def radioml2016():
    """Four examples of 16 samples, which are SAMPLES once sorted by class and SNR."""
    rows = (PAIRS / 128).astype("<f4").reshape(4, 16, 2).transpose(0, 2, 1).copy()
    return {("QPSK", 2): rows[3:], ("BPSK", 18): rows[2:3], ("BPSK", -20): rows[:2]}


def python2_pickle(groups):
    """As Python 2 wrote it: protocol 0, with the bytes of each array in a `str`."""
    text = "(dp0\n"
    for (name, snr), array in groups.items():
        shape = "".join(f"I{size}\n" for size in array.shape)
        text += (
            f"(S'{name}'\nI{snr}\ntcnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n({shape}t"
            f"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS{repr(array.tobytes())[1:]}\ntbs"
        )
    return text.encode() + pickle.STOP


def write_radioml2018(path, labels=(0, 4, 4, 23), **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=(PAIRS / 128).astype("<f4").reshape(4, 16, 2), **options)
        file["Y"], file["Z"] = np.eye(24, dtype=np.int64)[list(labels)], [[-20], [0], [2], [30]]
    return path


def gnuradio_header(size, rate=1e6, kind=1, is_complex=True, item_bytes=4, frequency=None):
    """What the File Meta Sink puts before `size` bytes of samples: two serialized dictionaries."""

    def dictionary(**fields):
        pairs = (b"\x09\x07\x02" + struct.pack(">H", len(key)) + key.encode() + x for key, x in fields.items())
        return b"".join(pairs) + b"\x06"

    def tagged(form, value):
        return {"i": b"\x03", "d": b"\x04", "Q": b"\x0b"}[form] + struct.pack(f">{form}", value)

    extra = dictionary(**({"rx_freq": tagged("d", frequency)} if frequency else {}))
    fixed = dictionary(
        strt=tagged("Q", 149 + len(extra)),
        bytes=tagged("Q", size),
        cplx=bytes([not is_complex]),
        type=tagged("i", kind),
        size=tagged("i", item_bytes),
        rx_time=b"\x0c\0\0\0\2" + tagged("Q", 0) + tagged("d", 0),
        rx_rate=tagged("d", rate),
        version=tagged("i", 0),
    )
    assert len(fixed) == 149
    return fixed + extra
