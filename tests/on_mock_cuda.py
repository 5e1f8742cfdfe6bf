"""The CUDA path's counts. test_mock_cuda.py runs these in a process on the mock, and so does

python -m bench.mock_cuda --no-autotune -m pytest --noconftest tests/on_mock_cuda.py
"""

import gc
from unittest import mock

import pytest
import torch
import triton

import rffm
from bench.jobs import write_recordings
from bench.mock_cuda.counts import Trace
from bench.workloads import Workload
from rffm.cli import app
from rffm.optim import Step, memory
from rffm.pretrain.trainer import Trainer
from rffm.runtime import Runtime

STEPS = 14
TOY = ["model.layers=1", f"train.steps={STEPS}", "train.warmup_steps=0", "train.decay_share=0"]
TOY += ["train.validation_batches=1", "train.tensorboard=false"]
MOST_LAUNCHES = 20  # in a step, outside its graph


def command(*arguments, settings=()):
    """Run an rffm command. Its trace also has the memory in use after each step."""
    collect, allocated = Trainer.collect, []

    def watched(trainer):
        allocated.append(torch.cuda.memory_allocated())
        return collect(trainer)

    release_memory()
    with mock.patch.object(Trainer, "collect", watched), Trace() as trace:
        trace.allocated = allocated
        app([*map(str, arguments), *(f"--set={x}" for x in settings)], standalone_mode=False)
    return trace


def release_memory():
    """Return the bytes that stay reserved, for earlier tests' graphs."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def faults_of(trace, most_launches=MOST_LAUNCHES):
    """Name what is wrong with a training run. The first step warms up, and the second records the graph."""
    steps = trace.steps[1:]
    faults = {
        "capture violation": trace.total.violations > 0,
        "not one graph": trace.total.graphs != 1 or trace.total.replays < STEPS - 1,
        "launches": any(step.launches > most_launches for step in steps),
        "sync": any(step.syncs > 1 for step in steps),
        "idle": any(step.drains or not step.replays_ahead for step in steps),
        "leak": trace.allocated[-2] > trace.allocated[3],
    }
    return {name for name, found in faults.items() if found}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("mock") / "data")


def pretrain(out, *data, settings=()):
    return command("pretrain", *data, "--config=small", f"--out={out}", settings=[*TOY, *settings])


@pytest.fixture(scope="module")
def run(data):
    return data.parent / "run", pretrain(data.parent / "run", data)


@pytest.fixture(scope="module")
def classifier(data, run):
    path = data.parent / "classifier.safetensors"
    return path, command("finetune", run[0], data, f"--out={path}", settings=[f"train.steps={STEPS}"])


def test_pretraining_is_one_graph_that_is_queued_ahead_within_the_memory_estimate(run):
    path, trace = run
    assert not faults_of(trace), trace.summary()
    config = rffm.checkpoint.open_checkpoint(path).config
    assert trace.peak_reserved <= estimate(rffm.build_task(config), config)


def test_generated_batches_add_no_sync(run, tmp_path):
    """One modulation and no channel compile soonest."""
    trace = pretrain(tmp_path, settings=["data.validation_share=0", "data.modulations=[BPSK]", "data.channel={}"])
    assert not faults_of(trace, most_launches=50), trace.summary()


def test_finetuning_is_one_graph_that_is_queued_ahead(classifier):
    assert not faults_of(classifier[1]), classifier[1].summary()


@pytest.mark.parametrize("name", ["predict", "embed --no-clusters", "evaluate"])
def test_inference_is_fused_and_reads_one_batch_behind(name, classifier, data, tmp_path):
    """These are 262,144 tokens. Of the 1,000 launches that `small` may take, 15 more layers need 420.

    Clustering would embed the transmissions as well, in a second pass.
    """
    with Trace() as loading:
        rffm.apply.load_classifier(classifier[0])
    trace = command(*name.split(), classifier[0], data, f"--out={tmp_path / 'out'}")
    counts = trace.total.since(loading.total)
    assert 0 < counts.launches <= 580, trace.summary()
    assert counts.syncs <= 8, trace.summary()
    assert counts.drains <= 1, trace.summary()
    assert counts.blas_launches <= 2 * counts.syncs, "only the patch projection and the head are unfused"


def estimate(task, config):
    """Without autotuning, the variants that keep more are never chosen."""
    runtime, tokens = Runtime.of(config), config.data.batch_size * (3 + config.data.patches)
    return memory.peak_bytes(task, runtime, memory.plan_memory(task, runtime)._replace(spare_memory=False), tokens)


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("small:256x256", ""),
        ("small:256x256", "model.recompute=true"),
        ("small:256x256", "backend=reference"),
        ("small:256x256", "backend=reference precision=float32"),
        ("base:1x64", "backend=reference precision=float32 model.layers=8"),  # nearly all of it is the optimizer's
    ],
)
def test_the_memory_estimate_is_enough_and_not_far_too_much(workload, settings):
    held, shape = release_memory(), Workload.parse(workload)
    sizes = [f"data.batch_size={shape.batch_size}", f"data.patches={shape.patches}"]
    config = rffm.load_config(shape.preset, ["compile=false", *sizes, *settings.split()])
    with Trace() as trace:
        with torch.device("cuda"):  # where the weights take none of the host's memory
            task = rffm.build_task(config)
        rffm.build_step(task, config)(shape.batch(config.model.patch_size))
    assert 0.5 <= (trace.peak_reserved - held) / (estimate(task, config) - memory.WORKSPACES) <= 1


def around_submit(action):
    submit = Step.submit

    def planted(step, batch, after=None):
        pending = submit(step, batch, after)
        action(batch, pending)
        return pending

    return mock.patch.object(Step, "submit", planted)


def breaking_the_graph():
    class Breaking(rffm.NextPatchPredictionTask):
        def forward(self, batch):
            torch._dynamo.graph_break()
            return super().forward(batch)

    return mock.patch.dict(rffm.OBJECTIVES, next_patch_prediction=Breaking)


@pytest.mark.parametrize(
    ("fault", "plant"),
    [
        ("sync", lambda: around_submit(lambda batch, _: [x.sum().item() for x in (batch.patches, batch.metadata)])),
        ("idle", lambda: around_submit(lambda _, pending: pending.result())),
        ("launches", lambda: around_submit(lambda batch, _: [row + 1 for row in batch.metadata[:MOST_LAUNCHES]])),
        ("leak", lambda: around_submit(lambda batch, _, kept=[]: kept.append(batch.metadata))),
        ("not one graph", breaking_the_graph),
    ],
)
def test_a_planted_fault_is_found(fault, plant, data, tmp_path):
    with plant():
        assert fault in faults_of(pretrain(tmp_path, data, settings=["data.validation_share=0"]))


def test_a_sync_during_capture_fails(data, tmp_path):
    """It comes last, since torch does not recover from a failed capture."""
    launch = triton.JITFunction.run

    def syncing(*args, **kwargs):
        torch.cuda.current_stream().synchronize()
        return launch(*args, **kwargs)

    planted = mock.patch.object(triton.JITFunction, "run", syncing)
    with Trace() as trace, planted, pytest.raises(RuntimeError, match="stream is capturing"):
        pretrain(tmp_path, data)
    assert trace.total.violations
