"""The CUDA path, on the mock CUDA runtime."""

import subprocess
import sys

import pytest

from bench import mock_cuda
from tests.support import ROOT, variables

pytestmark = pytest.mark.skipif(bool(mock_cuda.obstacle()), reason=mock_cuda.obstacle() or "")


def on_mock(cache, *arguments):
    command = [sys.executable, "-m", "bench.mock_cuda", f"--cache={cache}", *arguments]
    unoptimized = variables(
        DISABLE_PTXAS_OPT="1", DISABLE_LLVM_OPT="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )  # the kernels never run
    return subprocess.run(command, env=unoptimized, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_commands_keep_the_card_busy_and_planted_faults_are_found(tmp_path):
    """One process runs them all, so that each graph and kernel is compiled once."""
    inner = [
        "-m",
        "pytest",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "--show-capture=no",
        f"--basetemp={tmp_path / 'files'}",
    ]
    result = on_mock(tmp_path / "cache", "--no-autotune", *inner, "tests/on_mock_cuda.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_card_that_torch_was_not_built_for_gets_a_message(tmp_path):
    result = on_mock(tmp_path, "--card=V100", "-m", "rffm", "pretrain", f"--out={tmp_path / 'run'}")
    assert result.returncode == 1
    assert "error: device: cuda:0 (Mock V100, sm_70) cannot be used: torch" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
