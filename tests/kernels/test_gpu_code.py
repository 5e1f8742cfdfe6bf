"""What can be proved of the GPU code without a GPU. `python -m bench.gpu_code` covers more than these have time for."""

import json
import re

import pytest

from tests.support import ROOT, needs_triton, python

pytestmark = needs_triton


def compiled(arch, *jobs):
    """Return a row for each kernel of the jobs, with its faults."""
    script = f"""
import json
from bench.gpu_code import compile_job, faults
print(json.dumps([row | dict(faults=faults(row)) for job in {jobs} for row in compile_job({arch}, job)]))
"""
    result = python("-c", script, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_every_kernel_compiles_in_every_dtype():
    rows = compiled(90, "table:dtypes")
    source = "".join(path.read_text() for path in (ROOT / "kernels/rffm_kernels/triton").glob("*.py"))
    kernels = set(re.findall(r"\b(_\w+)\[(?:\(|grid)", source)) | set(re.findall(r": (_attention_\w+)", source))
    assert {row["kernel"] for row in rows} == kernels - {"_nothing"}


@pytest.mark.parametrize(
    ("arch", "jobs", "by_tma"),
    [(90, ["small:fused", "small:unfused", "small:tma", "base:fused"], 7), (89, ["small:fused"], 0)],
    ids=["sm_90", "sm_89"],  # sm_89 has the instructions of sm_80, and less shared memory
)
def test_the_kernels_of_a_step_meet_the_standards(arch, jobs, by_tma):
    rows = compiled(arch, *jobs)
    assert [row for row in rows if row["faults"]] == []
    assert sum(row["tma"] > 0 for row in rows) == by_tma


def test_the_fused_layer_keeps_to_its_bytes_and_launches():
    result = python("-m", "bench.traffic", "fused", TRITON_INTERPRET=None)
    moved, launches, _ = map(float, re.findall(r"\d+\.?\d*", result.stdout))
    assert 40 < moved <= 60
    assert 10 < launches <= 18
