"""What several test files share."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rffm

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "recordings"
TRITON = importlib.util.find_spec("triton") is not None
GPU = torch.cuda.is_available()
BACKENDS = ["reference", "cpu", "triton"] if TRITON else ["reference", "cpu"]

needs_triton = pytest.mark.skipif(not TRITON, reason="Triton is not installed")
needs_recordings = pytest.mark.skipif(not SHARED.is_dir(), reason="the real recordings are not here")

TOY = {
    "precision": "float32",
    "compile": "false",
    "model.layers": 1,
    "model.width": 32,
    "model.head_width": 32,
    "model.feed_forward": 48,
    "model.patch_size": 4,
    "data.batch_size": 3,
    "data.patches": 9,
}


def device_of(backend):
    """Triton runs natively where there is a GPU, and else in its interpreter."""
    return "cuda" if GPU and backend != "cpu" else "cpu"


def toy_overrides(backend="cpu", preset="mini", **changes):
    """Keys take `__` for a dot."""
    settings = TOY | {"backend": backend, "device": device_of(backend)}
    if preset == "tiny":
        del settings["model.head_width"]
    return [
        f"{key}={value}" for key, value in (settings | {k.replace("__", "."): v for k, v in changes.items()}).items()
    ]


def toy_config(backend="cpu", preset="mini", **changes):
    return rffm.load_config(preset, toy_overrides(backend, preset, **changes))


def toy_step(backend="cpu", preset="mini", **changes):
    config = toy_config(backend, preset, **changes)
    return rffm.build_step(rffm.build_task(config), config)


def ragged_batch(seed=0, patches=9, patch_size=4, device="cpu", fill=0.0):
    """Three examples: a whole one; one with a hole and a partial last patch; a short one with no metadata."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(3, patches, 2 * patch_size, generator=generator)
    mask = torch.ones_like(values, dtype=torch.bool)
    mask[1, 2] = mask[1, -1, 3:] = mask[2, patches // 2 :] = False
    known = torch.tensor([[True, True, True], [True, False, True], [False, False, False]])
    hertz = torch.tensor([[1e6, 433e6, 2e5], [48e3, 0, 12e3], [2e6, 1e9, 1e6]])
    return rffm.PatchBatch(hertz.masked_fill(~known, fill), known, values.masked_fill(~mask, fill), mask).to(device)


def relative_error(actual, expected):
    return float((actual.detach() - expected.detach()).abs().max() / expected.detach().abs().max())


def variables(**environment):
    """For a process that imports this copy of rffm. A variable that is None is unset."""
    found = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])} | environment
    return {name: value for name, value in found.items() if value is not None}


def python(*arguments, **environment):
    """Run Python in a process of its own."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=variables(**environment), cwd=ROOT, capture_output=True, text=True, check=False)
