"""Weights to start from: those that come with rffm, a run's, and a run's exported ones."""

import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import rffm
from rffm.checkpoint import SHIPPED, continued_config, open_checkpoint
from rffm.cli import app
from rffm.config.impairments import Impairments
from rffm.data import Dataset, Encoder
from rffm.pretrain import pretrain
from rffm.signals import devices, impair
from tests.package.runs import Trap, rows, short, write_recordings

ONE_STEP = "train.steps=1", "data.batch_size=2", "data.validation_share=0"


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starting")
    config = short(train__steps=3, data__center_frequency=433_920_123)
    pretrain(config, folder / "parent", write_recordings(folder / "private"), quiet=True)
    return folder / "parent"


def test_a_new_run_takes_the_weights_and_no_more_and_resumes_without_its_parent(parent, tmp_path):
    copy, child = shutil.copytree(parent, tmp_path / "copy"), tmp_path / "child"
    contrastive = {"objective__name": "contrastive", "objective__group": 3}
    config = short(train__steps=2, optimizer__learning_rate=0, seed=1, **contrastive)
    weights = pretrain(config, child, quiet=True, start_from=copy).task.state_dict()
    inherited = rffm.load_task(parent).state_dict()
    torch.testing.assert_close({name: weights[name] for name in inherited}, inherited, rtol=0, atol=0)
    assert [row["step"] for row in rows(child)] == [1, 2]
    shutil.rmtree(copy)
    pretrain(config, child, quiet=True, start_from=copy)
    with pytest.raises(rffm.ConfigError, match=r"train\.start_from: was"):
        pretrain(config, child, quiet=True, start_from=parent)


def test_from_brings_the_parents_model_and_refuses_another(parent, tmp_path):
    assert "finished" in run("pretrain", "--from", parent, "--out", tmp_path / "child", "--set", "train.steps=1")
    assert continued_config(parent).model == short().model
    with pytest.raises(rffm.ConfigError, match=r"another model, with model\.layers=1"):
        pretrain(short(model__layers=2), tmp_path / "deeper", start_from=parent)
    with pytest.raises(rffm.ConfigError, match="within the new run's folder"):
        pretrain(short(), parent, start_from=parent)


@pytest.mark.parametrize(("flags", "tolerance"), [([], 0), (["--half"], 1e-3)])
def test_exported_weights_are_a_run_without_its_optimizer_or_paths(flags, tolerance, parent, tmp_path):
    run("export", parent, "--format", "weights", "--out", out := tmp_path / "weights.safetensors", *flags)
    expected = rffm.load_task(parent).state_dict()
    torch.testing.assert_close(rffm.load_task(out).state_dict(), expected, rtol=tolerance, atol=tolerance / 1000)
    assert len(open_checkpoint(out).tensors) == len(expected)
    for private in b"private", b"433920123":
        assert private not in out.read_bytes()
        assert private in next(parent.glob("checkpoints/*")).read_bytes()


def test_an_option_of_another_format_is_refused(parent, tmp_path):
    arguments = ["export", str(parent), "--format", "weights", "--unknown", "--out", str(tmp_path / "weights")]
    assert "--unknown is for --format onnx" in str(CliRunner().invoke(app, arguments).exception)
    assert not list(tmp_path.iterdir())


def test_a_backbone_loads_without_its_objectives_plugin(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rffm.OBJECTIVES, "own", Trap)
        trained = pretrain(short(objective__name="own", train__steps=1), tmp_path, quiet=True).task.model
    torch.testing.assert_close(
        rffm.apply.load_embedder(tmp_path, device="cpu").model.state_dict(), trained.state_dict()
    )


def test_mini_comes_with_the_package_and_a_run_of_that_name_goes_first(parent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped, preset = open_checkpoint("mini"), rffm.load_config("mini-contrastive")
    assert SHIPPED["mini"].stat().st_size < 2e6
    assert (shipped.config.model, shipped.config.objective) == (preset.model, preset.objective)
    assert shipped.config.data == preset.data
    assert "from        mini\n" in run("pretrain", "--from=mini", "--out=own", *(f"--set={x}" for x in ONE_STEP))
    shutil.copytree(parent, "mini")
    assert rffm.load_pretrained("mini").width == short().model.width


def test_the_shipped_weights_beat_random_ones_on_new_devices_with_one_label_each():
    random = np.random.default_rng(0)
    packets = [devices.transmission(name, 250e3, random)[1000:2024] for name in devices.DEVICES for _ in range(9)]
    heard = Impairments(phase_deg=(-180, 180), carrier_offset=(0.05, 0.45), snr_db=(10, 20))
    x = impair(torch.from_numpy(np.stack(packets)), torch.arange(len(packets)), heard, causal=False)
    data = Dataset.from_numpy(x[::9].numpy(), Label=[*devices.DEVICES])
    labelled, right = (data, Encoder([*devices.DEVICES], "Label")), {}
    for pretrained in "true", "false":
        probe = rffm.apply.finetune(
            "mini", labelled, None, ["model.freeze=true", f"model.pretrained={pretrained}"], True
        )
        right[pretrained] = float((probe.outputs(x).argmax(1) == torch.arange(len(x)) // 9).float().mean())
    assert right["true"] > right["false"] + 0.1, right  # 78% and 64%
