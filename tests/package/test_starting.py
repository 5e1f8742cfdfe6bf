"""Weights to start from: those that come with rffm, a run's, and a run's exported ones."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

import rffm
from rffm.checkpoint import continued_config, open_checkpoint
from rffm.cli import app
from rffm.pretrain import pretrain
from tests.package.runs import Trap, rows, short, write_recordings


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
