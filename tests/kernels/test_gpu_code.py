"""Every Triton kernel compiles for the GPUs that we name, into the instructions that it should."""

import json
import re

import pytest

from tests.support import ROOT, needs_triton, python


@needs_triton
@pytest.mark.parametrize("arch", [80, 89, 90])
def test_every_kernel_compiles(arch):
    result = python("-m", "tests.kernels.stand_in", arch, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr  # too much shared memory is an error too
    launches = json.loads(result.stdout)

    source = "".join(path.read_text() for path in (ROOT / "kernels/rffm_kernels/triton").glob("*.py"))
    launched = set(re.findall(r"\b(_\w+)\[\(", source)) | set(re.findall(r"_launch\((_\w+)", source))
    assert {launch["kernel"] for launch in launches} == launched

    for launch in launches:
        if launch["dtype"] != "torch.float32" and launch["case"] == "small":
            assert launch["spills"] == 0, launch
            assert launch["wide_loads"] > 0, launch
            assert "attention" not in launch["kernel"] or launch["wgmma" if arch == 90 else "mma"] > 0, launch
