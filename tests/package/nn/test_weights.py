"""`Model.save` and `Model.load`."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch.testing import assert_close

import rffm
from bench.classifier_baseline import BASELINES
from rffm.nn.model import CLDNN, build_model


@pytest.fixture
def model():
    return CLDNN(4, 3)


def weights(model):
    return copy.deepcopy(model.state_dict())


def spoil(model):
    for x in model.state_dict().values():
        x.add_(1)


@pytest.mark.parametrize("name", BASELINES)
def test_files_pass_to_and_from_plain_pytorch(name, tmp_path):
    model, baseline, path = build_model(name, 4, 3), BASELINES[name](4, 3), tmp_path / "weights.pt"
    torch.save(baseline.state_dict(), path, _use_new_zipfile_serialization=False)  # as torch wrote them in rfml's day
    model.load(str(path), map_location=None)
    assert_close(model.state_dict(), baseline.state_dict())
    spoil(model)
    model.save(path)
    saved = torch.load(path, weights_only=True)
    assert type(saved) is OrderedDict
    assert_close(saved, model.state_dict())
    assert list(tmp_path.iterdir()) == [path]


def test_without_a_path_the_last_save_comes_back_and_leaves_no_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="there has been none"):
        model.load()
    model.save()
    spoil(model)
    model.save()
    saved = weights(model)
    spoil(model)
    model.load(map_location="ignored")
    assert_close(model.state_dict(), saved)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_apart_from_its_original(model, duplicate):
    model.save()
    saved, twin = weights(model), duplicate(model)
    assert_close(twin.outputs(x := torch.randn(2, 1, 2, 4)), model.outputs(x))
    spoil(twin)
    twin.save()
    del twin
    model.load()
    assert_close(model.state_dict(), saved)


def test_loading_executes_nothing(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"conv1.weight": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(rffm.RffmError, match="other than weights"):
        model.load(tmp_path / "weights.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: CLDNN(5, 3).save(path),
        lambda path: torch.save(dict(list(CLDNN(4, 3).state_dict().items())[:-1]), path),
        lambda path: torch.save(CLDNN(4, 3).state_dict() | {"dense2.bias": "text"}, path),
        lambda path: torch.save(CLDNN(4, 3).state_dict() | {"extra": torch.ones(1)}, path),
        lambda path: torch.save(torch.ones(3), path),
        lambda path: (CLDNN(4, 3).save(path), path.write_bytes(path.read_bytes()[:5000])),
        lambda path: path.touch(),
        lambda path: path.mkdir(),
    ],
    ids=["other length", "missing key", "no tensor", "extra key", "no dict", "truncated", "empty", "folder"],
)
def test_a_failed_load_changes_nothing(model, write, tmp_path):
    before = weights(model)
    write(tmp_path / "weights.pt")
    with pytest.raises(
        RuntimeError, match=r"weights\.pt (does not fit|holds a|could not be read as weights: \S)"
    ) as caught:
        model.load(tmp_path / "weights.pt")
    assert isinstance(caught.value, rffm.RffmError)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_missing_files_and_folders(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist") as caught:
        model.load(tmp_path / "none.pt")
    assert isinstance(caught.value, rffm.RffmError)
    model.save(path := tmp_path / "new" / "weights.pt")
    for target in path.parent, path / "weights.pt":
        with pytest.raises(RuntimeError, match="could not be written"):
            model.save(target)


@pytest.mark.parametrize(("error", "raised"), [(OSError(28, "No space"), rffm.RffmError), (KeyboardInterrupt,) * 2])
def test_a_failed_save_keeps_the_old_file(model, error, raised, tmp_path, monkeypatch):
    def fail(_, stream):
        stream.write(b"half")
        raise error

    (path := tmp_path / "weights.pt").write_bytes(b"old")
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(raised):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_saving_keeps_a_link_and_the_permissions(model, tmp_path):
    (target := tmp_path / "target.pt").touch(0o600)
    (link := tmp_path / "link.pt").symlink_to(target)
    model.save(link)
    assert link.is_symlink() and target.stat().st_size and target.stat().st_mode & 0o777 == 0o600
