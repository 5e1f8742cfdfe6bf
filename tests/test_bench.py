"""The benchmarks measure what they say, and the GPU report outlives its parts."""

import itertools
import json
import shlex

import numpy as np
import pytest
import torch

import rffm
from bench import report
from bench.workloads import Workload
from rffm.runtime import Runtime
from rffm_kernels.table import OPS
from tests.support import python, toy_config, toy_overrides


@pytest.mark.parametrize("kind", ["full", "ragged", "no-metadata"])
def test_the_baseline_trains_the_same_model(kind):
    from bench.baseline import BaselineStep

    config = toy_config()
    step, baseline = (
        rffm.build_step(rffm.build_task(config), config),
        BaselineStep(config, torch.device("cpu"), torch.float32, "eager"),
    )
    baseline.task.load_state_dict({key.removeprefix("model."): x for key, x in step.task.state_dict().items()})
    batch = Workload("mini", 4, 9, kind).batch(4)
    for _ in range(3):
        assert baseline(batch, needs_mask=kind == "no-metadata") == pytest.approx(step(batch).loss, rel=1e-4)


def test_a_cpu_with_bf16_also_runs_the_baseline_in_bf16(monkeypatch):
    from bench import step

    runtime = Runtime.of(toy_config())
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert step.runners_for(runtime) == ["rffm", "eager", "compiled"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert "compiled+bf16" in step.runners_for(runtime)
    assert step.runner("eager+bf16", Workload("mini", 1, 3), toy_config())[0].func.dtype == torch.bfloat16
    rates = {"rffm": 6, "rffm+bf16": 8, "eager": 2, "eager+bf16": 4}
    assert "1.50x (2.00x in bf16)" in step.summary({name: {"tokens_per_second": [x] * 3} for name, x in rates.items()})


def test_the_microbenchmarks_give_every_op_a_throughput(tmp_path):
    sizes = [f"--set={setting}" for setting in toy_overrides(data__batch_size=1)]
    quick = "--benchmark-max-time=0", "--benchmark-min-rounds=1", f"--benchmark-json={tmp_path / 'out.json'}"
    result = python("-m", "pytest", "bench/micro", "-k", "float32-cpu-cpu", *sizes, *quick, PYTEST_XDIST_WORKER=None)
    assert result.returncode == 0, result.stdout
    rows = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert {row["group"].split("-")[0] for row in rows} == set(OPS)
    assert all(row["extra_info"].get("GB/s", 0) + row["extra_info"].get("GFLOP/s", 0) > 0 for row in rows)


def test_the_report_survives_a_crash_and_a_hang(tmp_path):
    script = """import os, sys; print('{"results": 7}', file=open(sys.argv[1], "w")); print("said"); os._exit(139)"""
    write = f"-c {shlex.quote(script)} {{out}}"
    path, cpu = tmp_path / "report.json", torch.device("cpu")
    assert not report.write_report(
        {"hang": report.Section([], ["-c 'import time; time.sleep(99)'"])}, path, cpu, seconds=0.1
    )
    assert not report.write_report({"crash": report.Section(["-m missing"], [write, "-c pass"])}, path, cpu)
    found = json.loads(path.read_text())["sections"]
    assert [row["status"] for rows in found.values() for row in rows] == ["timed out", "failed", "passed"]
    assert (found["crash"][0]["results"], found["crash"][0]["output"]) == (7, ["said"])


def test_the_classifier_benchmark_times_both_jobs_on_both_sides(tmp_path):
    from bench import classifiers

    classifiers.main(["2x4"], ["cldnn"], rounds=1, out=tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["job"], *row["examples_per_second"]) for row in rows] == [
        ("evaluate", "rffm", "baseline"),
        ("train", "rffm", "baseline"),
    ]


def test_the_transfer_benchmark_keeps_test_files_apart_and_scores_them(tmp_path):
    from bench import transfer
    from bench.tasks import Devices

    for name, number in itertools.product(["noise", "tone"], range(8)):
        (folder := tmp_path / "devices" / name).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).normal(size=4096)
        (noise + 9 * (name == "tone")).astype(np.complex64).tofile(folder / f"{number}.cf32")
    task, choosing = Devices(tmp_path / "devices", False), Devices(tmp_path / "devices", True)
    tested = {recording.path for files in task.testing.values() for recording in files}
    assert len(tested) == 4
    assert not tested & {*task.unlabelled, *choosing.unlabelled, *(x[0].path for x in choosing.testing.values())}
    assert transfer.nearest_spectrum(task.labelled(10, 0), task.test(0), task.encoder).mean() > 0.9
