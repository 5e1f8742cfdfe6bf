"""Several processes on gloo."""

import re
import signal
import socket
import subprocess
import sys

import pytest
import torch

from rffm.checkpoint import checkpoints, read_stored, step_of
from rffm.errors import RffmError
from rffm.pretrain import pretrain
from rffm.pretrain.ranks import Ranks
from tests.package import ranked
from tests.package.runs import PATIENCE, arguments, assert_same_end, new_store, on_ranks, short, write_recordings
from tests.support import ROOT, variables

CLOSE = {"rtol": 1e-3, "atol": 2e-5}
STEADY = {"optimizer__eps": 1e-5}  # or AdamW magnifies the rounding of a gradient that is nearly zero


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("ranks") / "data")


@pytest.fixture(scope="module")
def alone(data):
    pretrain(short(**STEADY), data.parent / "alone", data, quiet=True)
    return data.parent / "alone"


def test_ranks_give_the_step_of_one_process_on_the_joined_batch(tmp_path):
    codes, logs = on_ranks(2, tmp_path, ranked.steps_equal_one_process)
    assert codes == [0, 0], logs


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_that_could_abort_the_exit_is_left(tmp_path):
    codes, logs = on_ranks(2, tmp_path, ranked.leaving_ends_the_threads)
    assert codes == [0, 0], logs


def test_a_run_goes_on_with_other_ranks_and_only_the_first_needs_its_folder(tmp_path, data, alone):
    command, store = arguments(tmp_path / "run-{rank}", data, **STEADY), new_store()
    codes, logs = on_ranks(2, tmp_path, ranked.command, command, "signal", store=store)
    assert (codes, logs[1]) == ([143, 143], ""), logs
    assert "step 5/10  stopped by SIGTERM" in logs[0]
    codes, logs = on_ranks(4, tmp_path, ranked.command, command, store=store)  # one more than there are examples
    assert (codes, logs[1:]) == ([0] * 4, [""] * 3), logs
    assert "step 5/10  resuming" in logs[0]
    assert [path.name for path in tmp_path.glob("run-*")] == ["run-0"]
    assert_same_end(tmp_path / "run-0", alone, **CLOSE)


@pytest.mark.parametrize(
    ("fault", "faulty", "message", "saved"),
    [
        ("recording", 1, "rank 1: a.cu8 is gone", 4),
        ("disk", 0, "could not be written: No space left", 3),
        ("nan", 1, "parameters check .* head.2.bias at step 5", 3),
        ("bug", 1, "rank 1: KeyError: 'oops'", 3),
        ("kill", 1, "rank 0 has lost another rank", 4),
    ],
)
def test_one_ranks_failure_stops_all_with_one_message(fault, faulty, message, saved, tmp_path, data):
    run = tmp_path / "run"
    codes, logs = on_ranks(2, tmp_path, ranked.command, arguments(run, data), fault, faulty)
    assert codes == [1, -signal.SIGKILL if fault == "kill" else 1], logs
    assert re.fullmatch(f"error: .*{message}.*", logs[0].splitlines()[-1])
    assert "Traceback" not in logs[0]
    assert "Traceback" in logs[1] if fault == "bug" else not logs[1]
    newest = step_of(checkpoints(run)[-1])
    assert newest == saved or (fault, newest) == ("kill", 3)  # it may die before rank 0 has all of step 4
    if fault == "nan":
        header, batch = read_stored(run / "failures" / "step-00000005" / "batch.safetensors")
        assert (header["ranks"], len(batch["patches"])) == (2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": "{rank}"}, "seed: rank 0 has 0, and rank 1 has 1"),
        ({"data__metadata_dropout": "{rank}.5"}, "rank 1: data.metadata_dropout: should be"),
        ({"model__layers": 2}, "already holds a run"),
    ],
)
def test_a_refusal_reaches_all_ranks(changes, message, tmp_path, data, alone):
    codes, logs = on_ranks(2, tmp_path, ranked.command, arguments(alone, data, **changes))
    assert (codes, logs[1]) == ([1, 1], ""), logs
    assert re.match(f"error: .*{message}", logs[0])


DIES_ONCE = """
import os, signal
from rffm.pretrain.trainer import Trainer

def submit(trainer, batch, submit=Trainer.submit):
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], trainer.submitted) == ("1", "0", 7):
        os.kill(os.getpid(), signal.SIGKILL)
    return submit(trainer, batch)

Trainer.submit = submit
"""


def test_torchrun_restarts_after_a_kill_and_the_run_finishes(tmp_path, data, alone):
    (plugin := tmp_path / "dies_once.py").write_text(DIES_ONCE)
    launch = "torch.distributed.run --nproc-per-node=2 --max-restarts=1 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    command = [sys.executable, "-m", *launch.split(), "--rdzv-endpoint=127.0.0.1:0", "-m", "rffm"]
    command += arguments(tmp_path / "run", data, "--plugin", plugin, **STEADY)
    environment = variables(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), OMP_NUM_THREADS="1")
    with subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=PATIENCE)
        finally:
            process.terminate()  # torchrun then stops its ranks
    assert process.returncode == 0
    assert re.search(r"step [5-7]/10  resuming", output)
    assert_same_end(tmp_path / "run", alone, **CLOSE)


NCCL_ERROR = """NCCL error in: c10d/NCCLUtils.cpp:94, unhandled system error, NCCL version 2.28.9
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
{}"""


@pytest.mark.parametrize(
    ("cause", "ending"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a1 (size 7340384)", "--shm-size=1g or --ipc=host"),
        ("socketStartConnect: Connection refused", "Connection refused"),
    ],
)
def test_an_nccl_error_keeps_its_cause(cause, ending, monkeypatch):
    error = torch.distributed.DistBackendError(NCCL_ERROR.format(cause))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: ranked.fail(error))
    (ranks := Ranks()).size = 2
    with pytest.raises(
        RffmError, match=f"^rank 0 failed in NCCL: unhandled system error.*{re.escape(cause)}"
    ) as raised:
        ranks.add_up(torch.ones(1))
    assert str(raised.value).endswith(ending)
