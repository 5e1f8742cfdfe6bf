import numpy as np
import pytest

from rffm.apply import finetune
from rffm.pretrain import pretrain
from tests.package.apply.signals import QUICK, write_classes
from tests.support import toy_config


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("labelled"), np.random.default_rng(0))


@pytest.fixture(scope="session")
def run(tmp_path_factory, labelled):
    folder = tmp_path_factory.mktemp("runs") / "run"
    pretrain(toy_config("auto", data__patches=16, train__steps=3, train__validation_batches=1), folder, labelled, True)
    return folder


@pytest.fixture(scope="session")
def stored(run, labelled):
    finetune(run, labelled, path := run.parent / "model.safetensors", QUICK, quiet=True)
    return path
