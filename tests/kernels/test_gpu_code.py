"""What can be proved of the GPU path without one. `python -m bench.gpu_code` covers more than these have time for."""

import json
import re

import pytest

from tests.support import ROOT, needs_triton, python

pytestmark = needs_triton


@pytest.mark.parametrize(
    ("arch", "jobs"),
    [
        (80, ["small:fused", "small:unfused"]),
        (89, ["small:fused", "small:unfused"]),
        (90, ["small:fused", "small:unfused", "base:fused", "table:dtypes"]),
    ],
)
def test_every_kernel_compiles(arch, jobs, tmp_path):
    result = python(
        "-m",
        "bench.gpu_code",
        *jobs,
        f"--arch={arch}",
        "--processes=1",
        "--out",
        tmp_path / "out",
        TRITON_INTERPRET=None,
    )
    assert result.returncode == 0, result.stdout + result.stderr

    source = "".join(path.read_text() for path in (ROOT / "kernels/rffm_kernels/triton").glob("*.py"))
    kernels = set(re.findall(r"\b(_\w+)\[(?:\(|grid)", source)) | set(re.findall(r": (_attention_\w+)", source))
    assert {row["kernel"] for row in json.loads((tmp_path / "out").read_text())} == kernels


def test_the_fused_layer_keeps_to_its_bytes_and_launches():
    result = python("-m", "bench.traffic", "fused", TRITON_INTERPRET=None)
    moved, launches, _ = map(float, re.findall(r"\d+\.?\d*", result.stdout))
    assert 40 < moved <= 60
    assert 10 < launches <= 18
