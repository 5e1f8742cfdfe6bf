import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # the workers share the cores, so idle threads must not spin

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.support import BACKENDS, GPU, device_of

if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """Whatever a test draws without a seed is the same on every run, and in any order."""
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return device_of(backend)
