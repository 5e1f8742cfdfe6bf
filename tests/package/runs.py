"""What the tests of long runs share. Processes of their own import it too."""

import contextlib
import json
import os
import socket
import sys
import time

import numpy as np
import torch

import rffm
from bench.kills import forks
from rffm.checkpoint import open_checkpoint
from rffm.pretrain.trainer import Trainer
from tests.support import toy_config, toy_overrides

SHORT = {
    "train__steps": 10,
    "train__warmup_steps": 2,
    "train__log_every": 1,
    "train__checkpoint_every": 3,
    "train__validate_every": 5,
    "train__validation_batches": 1,
    "train__tensorboard": "false",
}
PATIENCE = 240  # seconds: only a hang takes that long


def short(**changes):
    return toy_config(**SHORT | changes)


def arguments(run, *more, **changes):
    return ["pretrain", f"--out={run}", *map(str, more), *(f"--set={x}" for x in toy_overrides(**SHORT | changes))]


def rows(run, key="loss"):
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in row]


def losses(run):
    return [(row["step"], row.get("loss"), row.get("validation_loss")) for row in rows(run, "step")]


def assert_same_end(run, other, **tolerances):
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(open_checkpoint(run).tensors, open_checkpoint(other).tensors, **tolerances)
    np.testing.assert_allclose(*(np.array(losses(x), float) for x in (run, other)), **tolerances)


def write_recordings(folder, lengths=(3000, 20, 31, 900, 12, 27)):
    """Some are shorter than a toy window, so that batches are ragged."""
    folder.mkdir()
    for number, length in enumerate(lengths):
        np.random.default_rng(number).integers(0, 256, 2 * length, "u1").tofile(folder / f"{number}.cu8")
    return folder


@contextlib.contextmanager
def before_step(number, action):
    """Call `action(trainer)` once in this process, just before that step."""
    submit, pending = Trainer.submit, [action]

    def hooked(trainer, batch):
        if trainer.submitted + 1 == number and pending:
            pending.pop()(trainer)
        return submit(trainer, batch)

    Trainer.submit = hooked
    try:
        yield
    finally:
        Trainer.submit = submit


class Trap(rffm.NextPatchPredictionTask):
    """It drops patches at random. Its loss is NaN from training step `objective.options.at` on."""

    def __init__(self, model, config):
        super().__init__(model, config.model_copy(update={"objective": rffm.Config().objective}))
        self.at = config.objective.options.get("at", 10**9)
        self.register_buffer("calls", torch.tensor(0))
        self.head.insert(0, torch.nn.Dropout(0.3))

    def forward(self, batch):
        output = super().forward(batch)
        self.calls += self.training and self.at < 10**9
        return output._replace(loss=output.loss * (torch.nan if self.calls >= self.at else 1))


def as_rank(rank, size, port, log, function, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    torch.set_num_threads(1)
    with log.open("w") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    function(rank, *arguments)


def on_ranks(size, folder, function, *arguments, store=None):
    """Call `function(rank, *arguments)` in that many processes, which meet as under torchrun.

    Returns their exit codes, and what each printed.
    """
    store = store or new_store()
    logs = [folder / f"rank-{rank}.log" for rank in range(size)]
    processes = [
        forks().Process(target=as_rank, args=(rank, size, store.port, log, function, arguments))
        for rank, log in enumerate(logs)
    ]
    deadline = time.monotonic() + PATIENCE
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()


def new_store():
    host, port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
    return torch.distributed.TCPStore(
        host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def rffm_main(*arguments):
    from rffm.cli import main

    sys.argv[1:] = map(str, arguments)
    main()
