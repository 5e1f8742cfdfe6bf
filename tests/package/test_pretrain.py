import re
import shutil
import sys
from unittest.mock import ANY, patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from typer.testing import CliRunner

import rffm
from rffm.checkpoint import FORMAT_VERSION, checkpoint_path, checkpoints, open_checkpoint
from rffm.cli import app
from rffm.config import TrainConfig
from rffm.pretrain import pretrain
from rffm.pretrain.ranks import Ranks
from rffm.pretrain.trainer import Trainer, learning_rate_factor
from rffm_kernels.table import OPS
from tests.package.runs import rffm_main, rows
from tests.support import (
    GPU,
    ROOT,
    SHARED,
    needs_recordings,
    needs_triton,
    python,
    ragged_batch,
    toy_config,
    toy_overrides,
)

FIXTURE = ROOT / "tests" / "fixtures" / "format-1.safetensors"  # step 60 of 64. No release may replace it
BRIEF = {"train__steps": 4, "train__log_every": 1, "train__validation_batches": 1, "train__warmup_steps": 2}


def command(*arguments, overrides=()):
    """In this process, which has torch loaded. Returns what it printed."""
    arguments = ["pretrain", *map(str, arguments), *(f"--set={text}" for text in overrides)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_schedule():
    train = TrainConfig(steps=10, warmup_steps=2, decay_share=0.3)
    assert [learning_rate_factor(step, train) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_a_run_leaves_metrics_settings_and_checkpoints(tmp_path):
    config = toy_config(train__steps=7, train__log_every=3, train__checkpoint_every=2, train__keep_checkpoints=2)
    outcome = pretrain(config, tmp_path, quiet=True)
    assert [row["step"] for row in rows(tmp_path)] == [1, 3, 6, 7]
    assert rows(tmp_path, "validation_loss") == [{"step": 7, **outcome.validation._asdict(), "validation_set": ANY}]
    assert [path.name for path in checkpoints(tmp_path)] == ["step-00000006.safetensors", "step-00000007.safetensors"]
    assert rffm.load_config(tmp_path / "config.yaml") == config
    loaded = rffm.load_pretrained(tmp_path / "checkpoints", device="cpu", backend="reference")
    assert_close(loaded(ragged_batch()), outcome.task.model(ragged_batch()))


def test_a_runs_settings_name_its_data_and_repeat_it_to_the_bit(tmp_path, monkeypatch):
    np.arange(2000).astype("u1").tofile(tmp_path / "a.cu8")
    monkeypatch.chdir(tmp_path)
    first = pretrain(toy_config(**BRIEF), "first", "a.cu8", quiet=True)
    again = pretrain(rffm.load_config("first/config.yaml"), "again", quiet=True)
    assert first.checkpoint.read_bytes() == again.checkpoint.read_bytes()


FORMATS = {  # each fixture's last hidden state, and its next three losses
    1: (
        [-1.48743, -0.28718, 1.15931, -0.47779, -0.75939, -0.10222, -0.97726, -0.93187],
        [0.790638, 0.772321, 0.739941],
    ),
    2: ([-1.67949, -0.42208, 1.05469, 0.07482, -0.69836, 0.06599, -0.65516, -1.20599], [0.553105, 0.539314, 0.520894]),
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_format_gives_the_same_states_and_the_same_next_steps(backend, version):
    path, (states, losses) = FIXTURE.with_stem(f"format-{version}"), FORMATS[version]
    model, time = rffm.load_pretrained(path, "cpu", backend), torch.arange(36.0)
    batch = model.prepare(((2 + time.cos()) * torch.exp(0.3j * time**1.1))[None], metadata=[[1e6, 433e6, 2e5]])
    assert model(batch).hidden_states[0, -1].tolist() == pytest.approx(states, abs=1e-4)

    checkpoint = open_checkpoint(path)
    trainer = Trainer(checkpoint.config.model_copy(update={"backend": backend}), Ranks())
    trainer.start_from(checkpoint)
    assert [trainer.advance(batch).loss for _ in range(3)] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("version", FORMATS)
def test_a_run_resumes_from_a_checkpoint_of_any_format_alone(version, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    path = shutil.copy(FIXTURE.with_stem(f"format-{version}"), checkpoint_path(tmp_path, 60))
    pretrain(open_checkpoint(path).config, tmp_path, quiet=True)
    assert [row["step"] for row in rows(tmp_path)] == [61, 62, 63, 64]


def test_what_is_no_checkpoint_is_refused(tmp_path):
    with pytest.raises(rffm.RffmError, match="holds no checkpoint"):
        rffm.load_pretrained(tmp_path)
    path = tmp_path / "a.safetensors"
    path.write_bytes(FIXTURE.read_bytes()[:-5])
    with pytest.raises(rffm.RffmError, match="is damaged"):
        rffm.load_pretrained(path)
    save_file({}, path)
    with pytest.raises(rffm.RffmError, match="without rffm's header"):
        rffm.load_pretrained(path)
    save_file({}, path, {"rffm": '{"format": 99}'})
    with pytest.raises(rffm.RffmError, match="newer rffm"):
        rffm.load_pretrained(path)


@needs_triton
def test_triton_follows_the_reference(tmp_path):
    for backend in "triton", "reference":
        output = command("--out", tmp_path / backend, overrides=toy_overrides(backend, **BRIEF))
        assert re.search(f"backend +{backend}", output)
    triton, reference = ([row["loss"] for row in rows(tmp_path / backend)] for backend in ("triton", "reference"))
    assert len(triton) == 4
    assert triton == pytest.approx(reference, rel=1e-4)


@needs_recordings
def test_mini_learns_real_recordings(tmp_path):
    overrides = ["device=cpu", "data.batch_size=8", "train.steps=80", "train.warmup_steps=10"]
    output = command(SHARED / "devices", "--config", "mini", "--out", tmp_path, overrides=overrides)
    assert re.search("backend +cpu", output)
    assert re.search(r"validation loss 0\.\d+ \(zero predictor", output.splitlines()[-1])
    (row,) = rows(tmp_path, "validation_loss")
    assert row["validation_loss"] < 0.88 * row["zero_predictor_loss"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--set=model.layer=2", "model.layer: unknown key"),
        ("--set=model.feed_forward=1e13", "out of memory"),
        ("missing.cu8", "missing.cu8: No such file"),
    ],
)
def test_a_mistake_is_one_message(argument, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rffm"])
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        rffm_main("pretrain", "--out", tmp_path / "run", argument)
    assert not (tmp_path / "run").exists()


@needs_triton
@pytest.mark.skipif(GPU, reason="this machine has a GPU")
def test_triton_without_a_gpu_is_one_message(tmp_path):
    result = python("-m", "rffm", "pretrain", "--out", tmp_path, "--set=backend=triton", TRITON_INTERPRET=None)
    assert result.returncode == 1
    assert re.fullmatch("error: .*TRITON_INTERPRET.*\n", result.stderr)


def test_the_doctor_checks_every_op():
    result = python("-m", "rffm", "doctor", "--config=mini", "--set=device=cpu")
    assert result.returncode == 0, result.stderr
    for op in OPS:
        assert re.search(rf"^{op} +float32 +\d\.\de[-+]\d+ +cpu$", result.stdout, re.MULTILINE)


def test_help_does_not_import_torch():
    result = python("-X", "importtime", "-m", "rffm", "pretrain", "--help")
    assert "--config" in result.stdout
    assert not re.search(r"\| +torch\n", result.stderr)


def test_the_documented_plugin_trains(tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)[1])
    names = {"model__name": "running_mean", "objective__name": "next_power", "optimizer__name": "sgd"}
    with patch.dict(rffm.MODELS), patch.dict(rffm.OBJECTIVES), patch.dict(rffm.OPTIMIZERS):
        output = command("--out", tmp_path / "run", "--plugin", plugin, overrides=toy_overrides(**BRIEF, **names))
        assert rffm.load_pretrained(tmp_path / "run").patch.weight.isfinite().all()
    assert "running_mean" in output
    assert len(rows(tmp_path / "run")) == 4
