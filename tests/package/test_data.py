import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rffm
from rffm.checkpoint import FORMAT_1, open_checkpoint
from rffm.config.impairments import CHANNEL
from rffm.data import open_data
from rffm.pretrain import pretrain
from rffm.pretrain.identity import Data
from rffm.recordings import RecordingWarning
from tests.package.recordings import writers
from tests.package.runs import before_step, short
from tests.support import toy_config, toy_overrides

WINDOW = 36


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))


def write_noise(folder, lengths):
    for number, length in enumerate(lengths):
        (noise(length) + number).numpy().tofile(folder / f"{number}.cf32")
    return [folder]


def test_preparation_by_hand():
    batch = rffm.prepare_batch(
        [[0j, 0j, 3 + 4j, 0j, 5j, 99j]], 2, lengths=[5], metadata=[[1e6, 0, None]], remove_carrier=False
    )
    first, second = (25 / 4) ** 0.5, (50 / 5) ** 0.5
    assert_close(batch.patches[0], torch.tensor([[0, 0, 0, 0], [3 / first, 4 / first, 0, 0], [0, 5 / second, 0, 0]]))
    assert batch.element_mask.flatten().tolist() == [True] * 10 + [False] * 2
    assert batch.metadata_mask.tolist() == [[True, True, False]]


@pytest.mark.parametrize("exponent", [-30, -7, 3, 30])
@pytest.mark.parametrize(("size", "patch_size"), [(1, 1), (2, 9), (17, 4), (40, 8)])
def test_gain_does_not_matter(exponent, size, patch_size):
    scaled, plain = (rffm.prepare_batch(noise(2, size) * gain, patch_size) for gain in (10.0**exponent, 1))
    assert_close(scaled.patches, plain.patches)


@pytest.mark.parametrize("carrier", [-0.5, -0.31, 0, 0.07, 0.499])
def test_the_tuning_does_not_matter(carrier):
    samples = noise(3, 64) + 1
    tuned = samples * torch.exp(2j * torch.pi * carrier * torch.arange(1, 65, dtype=torch.float64)).cfloat()
    assert_close(rffm.prepare_batch(tuned, 8).patches, rffm.prepare_batch(samples, 8).patches, rtol=0, atol=1e-4)


def test_a_tone_comes_to_rest():
    patches = rffm.prepare_batch(torch.exp(1j * (0.5 + 2.0 * torch.arange(1, 33)))[None], 4).patches
    assert_close(patches.view(-1, 2), torch.tensor([0.877583, 0.479426]).expand(32, 2), rtol=0, atol=1e-4)


def test_a_non_finite_sample_is_not_hidden():
    samples = noise(1, 8)
    samples[0, 5] = torch.inf
    assert not rffm.prepare_batch(samples, 4).patches.isfinite().all()


@pytest.mark.parametrize("recorded", [False, True])
def test_an_example_depends_only_on_seed_step_and_place(recorded, tmp_path):
    paths = write_noise(tmp_path, [500] * 6) if recorded else []

    def batch(step, **changes):
        return open_data(paths, toy_config(data__sample_rate=1e6 if recorded else "null", **changes))[0].at(step)

    large = batch(7, data__batch_size=20)
    assert_close(batch(7).patches, large.patches[:3])
    assert torch.equal(batch(7).metadata_mask, large.metadata_mask[:3])
    assert not torch.equal(batch(7).patches, batch(8).patches)
    assert not torch.equal(batch(7).patches, batch(7, seed=1).patches)


@pytest.mark.parametrize("examples", [slice(None), slice(1, 3)])
@pytest.mark.parametrize("recorded", [False, True])
def test_steps_that_are_made_together_are_those_made_alone(examples, recorded, tmp_path):
    paths = write_noise(tmp_path, [500, 20, 9]) if recorded else []
    training, steps = open_data(paths, toy_config())[0], [14, 15, 16, 17, 90, 2]
    for step, batch in zip(steps, training.over(steps, examples=examples), strict=True):
        alone = training.at(step, examples=examples)
        assert_close((batch.patches, batch.valid_tokens), (alone.patches, alone.valid_tokens))


def names(batches):
    return {x.path.name for x, _, _ in batches.source.segments}


def test_recordings_are_held_out_whole_and_a_new_one_moves_no_old_one_there(tmp_path):
    config, trained = toy_config(), set()
    for count in (5, 6, 12, 25, 40):
        kept, held = map(names, open_data(write_noise(tmp_path, [100] * count), config))
        assert len(kept) + len(held) == count and not held & (trained := trained | kept)
    assert 1 <= len(held) <= 9
    for name in kept | held:
        shutil.copy(tmp_path / name, tmp_path / f"copy of {name}")
    assert names(open_data([tmp_path], toy_config(seed=1))[1]) == held | {f"copy of {name}" for name in held}


def test_a_run_that_trained_on_all_its_few_recordings_never_holds_one_out(tmp_path):
    (data := tmp_path / "data").mkdir()
    for count, steps in (4, 1), (9, 2):
        pretrain(
            short(train__steps=steps, train__warmup_steps=0),
            tmp_path / "run",
            write_noise(data, [500] * count),
            quiet=True,
            allow="data",
        )
    validation = open_data([], open_checkpoint(tmp_path / "run").config)[1]
    assert [row[1:] for row in validation.source.segments] == [(450, 50)] * 9


def test_the_split_and_windows_of_format_1_are_kept(tmp_path):
    """The figures are those of the first release."""
    generator = np.random.default_rng(0)
    for number in range(12):
        (tmp_path / f"{number}_250k.cu8").write_bytes(generator.bytes(400 + 20 * number))
    examples = np.arange(640, dtype=np.float32).reshape(20, 2, 16)
    (tmp_path / "0.pkl").write_bytes(pickle.dumps({("BPSK", 0): examples}, 2))
    config = toy_config(seed=2, data__sample_rate=1e6, data__batch_size=8).with_data(**FORMAT_1["config"]["data"])
    training, validation = open_data([tmp_path], config)
    assert names(validation) == {"0.pkl", "11_250k.cu8"}
    assert [origin["start"] for origin in training.origins(3)] == [146, 23, 78, 90, 216, 57, 74, 175]
    assert Data.of(training, validation).digest[:16] == "d204a5b3cc62e5ca"


def test_a_lone_recording_is_split_by_time_with_a_gap(tmp_path):
    training, validation = open_data(write_noise(tmp_path, [1000]), toy_config())
    assert [row[1:] for row in training.source.segments] == [(0, 900 - WINDOW)]
    assert [row[1:] for row in validation.source.segments] == [(900, 100)]
    last = torch.view_as_complex(training.source.fetch(np.full((1, 3), 1 - 1e-12)).payload)[0]
    np.testing.assert_array_equal(last, noise(1000)[900 - 2 * WINDOW : 900 - WINDOW])


def test_short_recordings_are_padded_and_hopeless_ones_refused(tmp_path):
    training, validation = open_data(write_noise(tmp_path, [10, 4]), toy_config())
    assert training.at(1).element_mask.sum((1, 2)).tolist() == [20] * 3
    assert validation is None
    with pytest.raises(rffm.RecordingError, match="nothing to predict"):
        open_data([tmp_path / "1.cf32"], toy_config())


def test_a_window_has_one_frequency_and_training_drops_fields(tmp_path):
    (tmp_path / "a.sigmf-data").write_bytes(bytes([9, 0]) * 500 + bytes([0, 9]) * 500)
    (tmp_path / "a.sigmf-meta").write_text(
        '{"global": {"core:datatype": "ci8", "core:sample_rate": 5},'
        ' "captures": [{"core:sample_start": 0, "core:frequency": 0}, {"core:sample_start": 500}]}'
    )
    config = toy_config(
        data__batch_size=400,
        data__sample_rate=77,
        data__center_frequency=1,
        data__replace_metadata="false",
        data__skip="nothing",
    )
    training, validation = (side.at(1) for side in open_data([tmp_path], config))
    assert (training.patches == training.patches[:, :1]).all()
    known = training.metadata_mask[:, 1]
    assert torch.equal(training.metadata[known, 1].float(), training.patches[known, 0, 1])
    assert training.metadata_mask.float().mean(0).tolist() == pytest.approx([0.8, 0.8, 0], abs=0.06)
    assert validation.metadata_mask[:, :2].all()
    assert (validation.metadata[:, 0] == 5).all()


def configured(tmp_path, text, **changes):
    (tmp_path / "run.yaml").write_text(f"extends: mini\ndata:\n  validation_share: 0\n  metadata_dropout: 0\n{text}")
    return rffm.load_config(tmp_path / "run.yaml", toy_overrides(**changes))


def write_sigmf(stem, data, annotations=(), **fields):
    metadata = {"global": {f"core:{key}": value for key, value in fields.items()}, "captures": []}
    rows = [{f"core:{key}": value for key, value in row.items()} for row in annotations]
    stem.with_suffix(".sigmf-meta").write_text(json.dumps(metadata | {"annotations": rows}))
    data.tofile(stem.with_suffix(".sigmf-data"))


@pytest.mark.parametrize(
    "types", [["u1"], ["i1"], [">i2"], ["<u2"], ["<u4"], ["<i4"], ["<f8"], ["u1", "<i2"], ["<u2", ">f4"]], ids=" ".join
)
def test_stored_samples_give_the_batch_of_their_values(types, tmp_path):
    for number, name in enumerate(types):
        dtype, generator = np.dtype(name), np.random.default_rng(number)
        order = {"<": "_le", ">": "_be"}.get(name[0], "")
        values = (
            generator.normal(size=60).astype(dtype)
            if dtype.kind == "f"
            else np.frombuffer(generator.bytes(60 * dtype.itemsize), dtype)
        )
        write_sigmf(tmp_path / str(number), values, datatype=f"c{dtype.kind}{8 * dtype.itemsize}{order}")
    batch = open_data([tmp_path], toy_config(data__batch_size=20))[0].at(1)
    expected = [rffm.prepare_batch(rffm.open_recording(path).read()[None], 4) for path in tmp_path.glob("*-meta")]
    matches = torch.stack([(batch.patches - other.patches).abs().amax((1, 2)) < 1e-5 for other in expected])
    assert matches.any(0).all()
    assert matches.any(1).all()
    assert batch.valid_tokens == batch.token_mask.sum() == 20 * 8  # 30 samples, and no more patches than they need
    assert batch.patches.shape[1] == 8


@pytest.mark.parametrize("name", ["a.cf32", "a.npy", "a.wav", "a.sigmf-data", "a.h5"])
def test_a_file_that_shrank_is_named(name, tmp_path):
    samples, path = noise(40_000).numpy(), tmp_path / name
    if name == "a.sigmf-data":
        write_sigmf(tmp_path / "a", samples, datatype="cf32_le", num_channels=2)
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("X", data=samples.view("f4").reshape(-1, 1000, 2), chunks=(1, 1000, 2))
            file["Y"], file["Z"] = np.eye(24, dtype="i1")[[0] * 40], np.zeros(40)
    else:
        wav = writers.riff(writers.fmt(), writers.chunk(b"data", (samples.view("f4") * 99).astype("<i2").tobytes()))
        path.write_bytes({"a.cf32": samples.tobytes(), "a.npy": writers.npy(samples), "a.wav": wav}[name])
    batches = open_data([tmp_path], toy_config(data__skip="constant"))[0]
    os.truncate(path, 8192)
    with pytest.raises(rffm.RecordingError, match=rf"{name}.*changed"):
        list(batches.over([2]))


def test_a_run_saves_when_a_capture_is_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr("rffm.data.batches.MOST_STEPS_AT_ONCE", 1)
    write_noise(tmp_path, [5000])
    config = short(train__checkpoint_every=10, train__validate_every=10)
    with (
        before_step(2, lambda _: os.truncate(tmp_path / "0.cf32", 800)),
        pytest.raises(rffm.RecordingError, match=r"0\.cf32"),
    ):
        pretrain(config, tmp_path / "run", tmp_path / "0.cf32", quiet=True)
    assert 2 <= open_checkpoint(tmp_path / "run").step < 10


def test_nan_beyond_the_opening_scan_is_skipped_wherever_a_run_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("rffm.data.batches.MOST_SCANNED_SAMPLES", 0)
    noise(1000).index_fill(0, torch.arange(0, 1000, 70), torch.nan).numpy().tofile(data := tmp_path / "a.cf32")
    with pytest.warns(RecordingWarning, match=r"a\.cf32: windows that hold NaN .* skipped"):
        whole, resumed = (list(open_data([data], toy_config())[0].over(range(first, 20))) for first in (1, 19))
    assert all(batch.patches.isfinite().all() for batch in whole)
    assert torch.equal(whole[-1].patches, resumed[0].patches)


@pytest.mark.parametrize("live", [900, 100])
def test_windows_in_dropouts_are_drawn_again(live, tmp_path):
    """With few live samples, some windows fail every attempt."""
    np.pad(noise(live).numpy(), (3000, 3000), constant_values=1j).tofile(tmp_path / "a.cf32")
    with pytest.warns(RecordingWarning, match=r"a\.cf32: windows that are constant"):
        training, validation = open_data([tmp_path], toy_config(data__batch_size=200))
    starts = [origin["start"] for origin in training.origins(1)]
    assert validation is None and min(starts) > 3000 - WINDOW and max(starts) < 3000 + live and len(set(starts)) > 60
    samples = rffm.open_recording(tmp_path / "a.cf32").read()
    expected = rffm.prepare_batch(np.stack([samples[start : start + WINDOW] for start in starts]), 4)
    assert_close(training.at(1, examples=slice(100, 200)).patches, expected.patches[100:])


def test_constant_recordings_are_left_out_and_refused_if_they_are_all(tmp_path):
    (tmp_path / "stuck.cu8").write_bytes(bytes([127, 128]) * 5000)
    (tmp_path / "zero.cf32").write_bytes(bytes(8000))
    with pytest.raises(rffm.RecordingError, match=r"nothing to learn.*stuck\.cu8.*zero\.cf32"):
        open_data([tmp_path], toy_config())
    (1j ** np.arange(999)).astype("c8").tofile(tmp_path / "tone.cf32")
    with pytest.warns(RecordingWarning, match=r"constant, and left out: .*stuck\.cu8.*zero\.cf32$"):
        assert list(map(names, open_data([tmp_path], toy_config()))) == [{"tone.cf32"}] * 2
    (tmp_path / "step.cs8").write_bytes(bytes(2_000_000) + bytes([1, 1]))
    with pytest.warns(RecordingWarning), pytest.raises(rffm.RecordingError, match=r"every window drawn is constant"):
        open_data([tmp_path / "step.cs8"], toy_config())


def test_sources_have_their_own_settings_and_weights(tmp_path, monkeypatch):
    (tmp_path / "captures").mkdir()
    for name in "a.raw", "b.cu8", "c.cu8":
        (tmp_path / "captures" / name).write_bytes(bytes(range(200)))
    sources = """
  sample_rate: 3
  sources:
    - {path: captures/*.raw, datatype: ci8, sample_rate: 1, center_frequency: 0, weight: 6}
    - {path: captures/b.cu8, sample_rate: 2}
"""
    config = configured(tmp_path, sources, data__batch_size=2000)
    monkeypatch.chdir(tmp_path / "captures")
    batch = open_data(["."], config)[0].at(1)
    assert (batch.metadata[:, 0].long().bincount() / 2000).tolist() == pytest.approx([0, 0.75, 0.125, 0.125], abs=0.03)
    assert torch.equal(batch.metadata_mask[:, 1], batch.metadata[:, 0] == 1)


def test_the_current_folder_is_no_part_of_a_pattern(tmp_path, monkeypatch):
    for name, length in ("day[1]", 100), ("day1", 200):
        (tmp_path / name).mkdir()
        write_noise(tmp_path / name, [length])
    monkeypatch.chdir(tmp_path / "day[1]")
    ((recording, _, _),) = open_data(["*.cf32"], toy_config(data__validation_share=0))[0].source.segments
    assert recording.path == tmp_path / "day[1]" / "0.cf32"


def test_a_file_in_two_sources_is_refused(tmp_path):
    write_noise(tmp_path, [100])
    (tmp_path / "link.cf32").hardlink_to(tmp_path / "0.cf32")
    with pytest.raises(rffm.RecordingError, match=r"link\.cf32 is in both"):
        open_data([], configured(tmp_path, "  sources: [0.cf32, 'l*.cf32']"))


def test_the_problems_of_all_sources_are_listed(tmp_path):
    with pytest.raises(rffm.RecordingError, match=r"(?s)a\.cu8.*b\.cu8.*c\.cu8"):
        open_data([tmp_path / "c.cu8"], configured(tmp_path, "  sources: [a.cu8, b.cu8]"))


def test_an_annotation_that_holds_the_window_gives_its_bandwidth(tmp_path):
    bands = [(0, 300, 10), (200, 200, 20)]
    annotations = [
        {"sample_start": a, "sample_count": n, "freq_lower_edge": 0, "freq_upper_edge": hz} for a, n, hz in bands
    ]
    write_sigmf(tmp_path / "a", np.arange(2 * (1000 + WINDOW - 1)).astype("i1"), annotations, datatype="ci8")
    source = open_data([tmp_path / "a.sigmf-meta"], configured(tmp_path, ""))[0].source
    starts = [0, 199, 200, 300 - WINDOW, 301 - WINDOW, 400 - WINDOW, 401 - WINDOW]
    found = source.fetch(np.array([[0, (start + 0.5) / 1000, 0] for start in starts])).metadata[:, 2]
    np.testing.assert_array_equal(found, [10, 10, np.nan, np.nan, 20, 20, np.nan])


def test_a_data_sets_examples_are_windows_and_are_split_whole(tmp_path):
    examples = np.arange(1, 41, dtype=np.float32).reshape(2, 20, 1, 1) * np.ones((2, 16), np.float32)
    (tmp_path / "RML2016.10a.pkl").write_bytes(pickle.dumps({("BPSK", 0): examples[0], ("QPSK", 0): examples[1]}, 2))
    sides = []
    for batches in open_data([tmp_path], toy_config(data__skip="nothing")):
        payload = batches.source.fetch(np.random.default_rng(0).random((999, 3))).payload
        assert payload.shape == (999, 16, 2)
        assert (payload == payload[:, :1, :1]).all()
        sides.append(set(payload.unique().tolist()))
    assert len(sides[0]) + len(sides[1]) == len(sides[0] | sides[1]) == 40
    assert len(sides[1]) < 10


@pytest.mark.parametrize("recorded", [False, True])
def test_ranks_and_reading_ahead_give_the_same_examples(recorded, tmp_path):
    paths = write_noise(tmp_path, [500, 21]) if recorded else []
    batches = open_data(paths, toy_config(data__batch_size=6, data__augment__snr_db="[0, 10]"))[0]
    for step, half in zip(range(4, 9), batches.over(range(4, 9), examples=slice(3, 6)), strict=True):
        assert_close(half.patches, batches.at(step).patches[3:])


def test_only_training_is_augmented(tmp_path):
    paths = write_noise(tmp_path, [500] * 6)
    configs = (toy_config(data__remove_carrier="false", data__augment__snr_db=snr) for snr in ("null", 20))
    plain, noisy = (open_data(paths, config) for config in configs)
    assert torch.equal(plain[1].at(1).patches, noisy[1].at(1).patches)
    assert 0.001 < (plain[0].at(1).patches - noisy[0].at(1).patches).square().mean() < 0.05


def test_generated_signals_follow_their_settings():
    config = toy_config(data__modulations="[BPSK]", data__channel__snr_db="[60, 60]")
    assert config.data.channel == CHANNEL.model_copy(update={"snr_db": (60, 60)})
    assert not torch.equal(
        *(open_data([], x)[0].at(1).patches for x in (config, toy_config(data__modulations="[BPSK]")))
    )
    with pytest.raises(rffm.ConfigError, match=r"data\.modulations: 'BSPK'"):
        open_data([], toy_config(data__modulations="[BSPK]"))


def test_preparation_leaves_the_samples_alone():
    rffm.prepare_batch(samples := noise(2, 8), 4, lengths=[8, 3])
    assert torch.equal(samples, noise(2, 8))


def test_a_datatype_replaces_only_the_types_that_it_is_meant_for(tmp_path):
    (folder := tmp_path / "run [2]").mkdir()
    for name in "a.raw", "b.cs16":
        (folder / name).write_bytes(bytes(range(200)))

    def types(text):
        return sorted(x.datatype.name for x, _, _ in open_data([], configured(folder, text))[0].source.segments)

    assert types("  sources: [{path: ., datatype: ci8}]") == ["ci16_le", "ci8"]
    with pytest.warns(RecordingWarning, match="replaces"):
        assert types("  sources: [{path: '*.cs16', datatype: ci8}]") == ["ci8"]
    (folder / "c.data").write_bytes(bytes(range(200)))
    with pytest.raises(rffm.RecordingError, match=r"c\.data: .*Say which"):
        types("  datatype: ci8\n  paths: [.]")
    assert types("  datatype: ci8\n  paths: [.]\n  sources: [{path: c.data, datatype: cu8}]") == [
        "ci16_le",
        "ci8",
        "cu8",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_neither_most_of_the_samples_nor_a_whole_source_is_held_out(seed, tmp_path):
    write_noise(tmp_path, [500, 500, 90_000, 500, 500, 900])
    (noise(90_000) * (2 + seed)).numpy().tofile(tmp_path / "2.cf32")
    config = toy_config(data__validation_share=0.4, data__sources=f"[{tmp_path}/5.cf32]")
    training, validation = open_data([tmp_path], config)
    assert {"2.cf32", "5.cf32"} <= names(training)
    assert "2.cf32" not in names(validation) > {"5.cf32"}


def test_augmentation_tells_nothing_of_a_later_burst():
    quiet = noise(1, 64)
    burst = quiet * torch.tensor([1.0] * 32 + [100.0] * 32)
    causal = CHANNEL.model_copy(update={"clock_offset_ppm": None})
    assert_close(*(rffm.signals.impair(x, torch.tensor([1]), causal)[:, :32] for x in (quiet, burst)))


def test_non_finite_samples_are_listed_before_the_first_step(tmp_path):
    for name in "ab":
        noise(400_000).index_fill(0, torch.tensor(300_001), torch.nan).numpy().tofile(tmp_path / f"{name}.cf32")
    with pytest.raises(rffm.RecordingError, match=r"a\.cf32: sample 300,001 .*\n.*b\.cf32"):
        open_data([tmp_path], toy_config())


def test_settings_for_the_other_kind_of_data_are_refused(tmp_path):
    with pytest.raises(rffm.ConfigError, match=r"data\.datatype is for recordings"):
        open_data([], toy_config(data__datatype="ci8"))
    with pytest.raises(rffm.ConfigError, match=r"data\.channel is for generated"):
        open_data(write_noise(tmp_path, [100]), toy_config(data__channel__snr_db=3))
