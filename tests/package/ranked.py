"""What each rank runs in test_ranks.py."""

import copy
import dataclasses
import errno
import functools
import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch

import rffm
from rffm import checkpoint
from rffm.batch import TENSORS
from rffm.pretrain.ranks import join_ranks
from tests.package.runs import before_step, rffm_main
from tests.support import ragged_batch, toy_config, toy_step


def state(step):
    return copy.deepcopy((step.task.state_dict(), step.optimizer.state_dict()["state"]))


def steps_equal_one_process(rank):
    ranks, graphs, compile = join_ranks(), [], torch.compile

    def counting(graph, inputs, **_):
        graphs.append(graph)
        return graph

    torch.compile = lambda function, **options: compile(function, backend=counting, **options)
    rffm.OPTIMIZERS["sgd"] = lambda parameters, config: torch.optim.SGD(parameters, 0.1)
    for changes in {}, {"train__micro_batch_tokens": 12}, {"optimizer__name": "sgd"}, {"compile": True}:
        config = toy_config(optimizer__eps=1e-5, **changes)
        ours = rffm.build_step(rffm.build_task(config), config, ranks)
        alone = toy_step(optimizer__eps=1e-5, optimizer__name=config.optimizer.name)
        for seed, cut in enumerate([1] if config.compile else [1, 2, 3, 0, 2]):
            batch = ragged_batch(seed)
            if seed == 4:  # rank 1 has an example, and no target
                batch.element_mask[2, 1:] = False
            own = {name: getattr(batch, name)[cut:] if rank else getattr(batch, name)[:cut] for name in TENSORS}
            own = rffm.PatchBatch(**own) if len(own["patches"]) else None
            assert ours(own) == pytest.approx(alone(batch), rel=1e-5)
            torch.testing.assert_close(state(ours), state(alone), rtol=1e-3, atol=2e-6)
        torch.testing.assert_close(*ranks.gather(state(ours)), rtol=0, atol=0)
    assert len(graphs) == 1
    assert "rffm._attention_block_forward" in graphs[0].print_readable(print_output=False)

    ours.runtime, before, batch = ours.runtime._replace(compile=False), state(ours), ragged_batch()
    batch.patches[0, 0, 0] = math.nan if rank else 0
    with pytest.raises(rffm.NonFiniteError, match=r"input.*patches"):
        ours(batch)
    with pytest.raises(rffm.RffmError, match="no valid target"):
        ours(dataclasses.replace(batch, element_mask=torch.zeros_like(batch.element_mask)))
    torch.testing.assert_close(state(ours), before, rtol=0, atol=0)


def fail(error, *_):
    raise error


def fills_up(tensors, path, metadata, save_file=checkpoint.save_file):
    if json.loads(metadata["rffm"])["step"] > 3:
        raise OSError(errno.ENOSPC, "No space left")
    save_file(tensors, path, metadata)


FAULTS = {
    "none": lambda _: None,
    "signal": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "recording": functools.partial(fail, rffm.RecordingError("a.cu8 is gone")),
    "bug": functools.partial(fail, KeyError("oops")),
    "nan": lambda trainer: trainer.task.head[2].bias.data.fill_(math.nan),
    "disk": lambda _: setattr(checkpoint, "save_file", fills_up),
}


def command(rank, arguments, fault="none", faulty=1):
    """With a fault on one rank before step 5. `{rank}` in an argument is the rank."""
    with before_step(5, FAULTS[fault if rank == faulty else "none"]):
        rffm_main(*(argument.replace("{rank}", str(rank)) for argument in arguments))


def leaving_ends_the_threads(_):
    def threads():
        return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop\n")

    ranks, default_group = join_ranks(), torch.distributed.group.WORLD  # kept alive, as torch's own modules do
    assert ranks.gather(ranks.rank) == list(range(default_group.size()))
    before = threads()
    ranks.leave()
    assert threads() < before
