"""Checkpoints, and going on from them."""

import contextlib
import errno
import fcntl
import functools
import gc
import json
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.progress import ProgressSample

import rffm
from bench import kills
from bench.run import run_with
from rffm import checkpoint
from rffm.checkpoint import checkpoint_path, checkpoints, open_checkpoint, read_stored, step_of, write_stored
from rffm.errors import DamagedError, Interrupted
from rffm.files import PARTIAL
from rffm.pretrain import pretrain
from rffm.pretrain.identity import Data
from rffm.pretrain.trainer import Validation, Validator
from rffm.report.curves import curves_of
from tests.package.runs import PATIENCE, Trap, assert_same_end, before_step, rows, short, write_recordings


def stop(config, run, data=(), at=5, by=signal.SIGTERM):
    with before_step(at, lambda _: [os.kill(os.getpid(), by) for _ in range(2)]), pytest.raises(Interrupted) as caught:
        pretrain(config, run, data, quiet=True)
    return caught.value.code


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def steps(run):
    return [step_of(path) for path in checkpoints(run)]


def flip_a_bit(path, at=-9):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    return bytes(data)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    pretrain(short(), run := tmp_path_factory.mktemp("unbroken"), quiet=True)
    return run


def test_kills_at_random_moments_change_no_bit(tmp_path):
    config = short(train__steps=160, train__checkpoint_every=5, train__validate_every=40, train__tensorboard="auto")
    found = kills.compare(config, tmp_path, [], kills=4, seed=0)
    assert found["same_bits"]
    assert found["same_metrics"]
    assert found["kills"] >= found["in_saves"] >= 1
    assert not list(tmp_path.rglob(f"*{PARTIAL}"))


@pytest.mark.parametrize(("by", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 129)])
def test_a_signal_saves_and_the_same_command_goes_on(by, code, tmp_path, unbroken, capsys, request):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    handler = signal.getsignal(by)
    assert stop(short(), tmp_path, at=4, by=by) == code
    assert (steps(tmp_path), signal.getsignal(by)) == ([3, 4], handler)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 9}\n{"step": 6, "lo')
    pretrain(short(), tmp_path)
    assert "step 4/10  resuming from" in capsys.readouterr().out
    assert_same_end(tmp_path, unbroken)


def test_dropout_and_another_optimizer_resume_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.setitem(rffm.OBJECTIVES, "trap", Trap)
    monkeypatch.setitem(rffm.OPTIMIZERS, "nadam", lambda parameters, config: torch.optim.NAdam(parameters))
    config = short(objective__name="trap", optimizer__name="nadam")
    stop(config, tmp_path / "a")
    for name in "ab":
        pretrain(config, tmp_path / name, quiet=True)
    assert_same_end(tmp_path / "a", tmp_path / "b")


def test_a_finished_run_says_so_and_is_left_alone(tmp_path, capsys):
    with ThreadPoolExecutor(1) as thread:  # where no signal can be handled
        first = thread.submit(pretrain, short(train__tensorboard="auto"), tmp_path, quiet=True).result()
    before = contents(tmp_path)
    again = pretrain(short(train__tensorboard="auto"), tmp_path)
    assert "already finished" in capsys.readouterr().out
    assert (again[1:], contents(tmp_path)) == (first[1:], before)
    torch.testing.assert_close(again.task.state_dict(), first.task.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_a_longer_run_is_one_that_was_that_long_from_the_start(share, tmp_path):
    first, longer = (short(train__steps=x, train__decay_share=share, train__keep_checkpoints=1) for x in (10, 17))
    ending = pretrain(first, tmp_path / "a", quiet=True).checkpoint.read_bytes()
    with before_step(1, lambda _: share == 1 or pytest.fail("it began again")):
        pretrain(longer, tmp_path / "a", quiet=True)
    pretrain(longer, tmp_path / "b", quiet=True)
    assert_same_end(tmp_path / "a", tmp_path / "b")
    assert checkpoint_path(kept := tmp_path / "a" / "earlier" / "steps-10", 10).read_bytes() == ending
    assert len(rows(kept)) == 10


def test_a_run_may_end_sooner_but_not_in_its_past(tmp_path, unbroken):
    stop(short(train__steps=100), tmp_path)
    with pytest.raises(rffm.ConfigError, match=r"train\.steps: .* too late"):
        pretrain(short(train__steps=4), tmp_path, quiet=True)
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


def test_the_last_few_the_best_and_the_one_before_the_decay_are_kept(tmp_path, monkeypatch):
    def validate(self):
        return Validation(abs(self._trainer.done - 5.0))

    monkeypatch.setattr(Validator, "__call__", validate)
    config = short(train__steps=20, train__decay_share=0.5, train__keep_checkpoints=2)
    stop(config, tmp_path, at=7)
    assert pretrain(config, tmp_path, quiet=True).best == checkpoint_path(tmp_path, 5)
    assert steps(tmp_path) == [5, 10, 18, 20]


def test_losses_on_other_validation_windows_do_not_decide_the_best(tmp_path, monkeypatch):
    losses = {5: 0.1, 10: 0.5, 15: 0.4, 20: 0.6}
    monkeypatch.setattr(Validator, "__call__", lambda self: Validation(losses[self._trainer.done]))
    settings = {"train__steps": 20, "train__decay_share": 0, "train__keep_checkpoints": 1}
    stop(short(**settings), tmp_path, at=7)
    outcome = pretrain(short(**settings, train__validation_batches=2), tmp_path, quiet=True)
    assert (outcome.best, steps(tmp_path)) == (checkpoint_path(tmp_path, 15), [5, 15, 20])


def test_keeping_fewer_checkpoints_deletes_none_unasked(tmp_path):
    stop(short(train__keep_checkpoints=9), tmp_path, at=7)
    with pytest.raises(rffm.ConfigError, match=r"was 9, and is now 3.*\n.*--allow train\.keep_checkpoints"):
        pretrain(short(), tmp_path, quiet=True)
    assert steps(tmp_path) == [3, 5, 6, 7]
    pretrain(short(), tmp_path, quiet=True, allow="train.keep_checkpoints")
    assert 3 not in steps(tmp_path)


def test_a_longer_run_says_when_it_must_go_further_back(tmp_path, unbroken, caplog):
    run = shutil.copytree(unbroken, tmp_path / "run")
    checkpoint_path(run, 8).unlink()
    pretrain(short(train__steps=11), run, quiet=True)
    assert "Step 8, the last before the decay, has no intact checkpoint" in caplog.text


def test_steps_go_on_while_a_snapshot_is_written(tmp_path, unbroken, monkeypatch):
    later = threading.Event()

    def slow(*arguments):
        assert later.wait(PATIENCE)
        write_stored(*arguments)

    monkeypatch.setattr("rffm.pretrain.checkpoints.write_stored", slow)
    with before_step(5, lambda _: later.set()):
        pretrain(short(train__keep_checkpoints=9), tmp_path, quiet=True)
    for step in steps(tmp_path)[1:]:
        checkpoint_path(tmp_path, step).unlink()
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 500)])
def test_a_damaged_checkpoint_is_named_skipped_and_kept(damage, tmp_path, unbroken, caplog):
    stop(short(), tmp_path, at=7)
    damage(newest := checkpoints(tmp_path)[-1])
    damaged = newest.read_bytes()
    assert open_checkpoint(tmp_path).step == 6
    assert newest.name in caplog.text
    caplog.clear()
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)
    assert newest.name in caplog.text
    assert newest.with_suffix(".damaged").read_bytes() == damaged


@pytest.mark.parametrize("steps", [[3], [3, 4]], ids=["old", "all"])
def test_no_damaged_checkpoint_is_removed(steps, tmp_path, unbroken, caplog):
    stop(short(), tmp_path, at=4)
    damaged = [flip_a_bit(checkpoint_path(tmp_path, step)) for step in steps]
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("checkpoints/*.damaged"))] == damaged
    assert caplog.text.count("is damaged") == len(steps)
    assert ("starts again" in caplog.text) == (steps == [3, 4])


def test_stored_files_keep_their_contents_and_notice_any_change(tmp_path):
    tensors = {"half": torch.ones(2, 3).bfloat16().T, "flag": torch.tensor(True), "none": torch.ones(0)}
    tensors["tied"] = tensors["flag"]
    write_stored(path := tmp_path / "new" / "a.safetensors", tensors, {"classes": ("AM", "FM"), 1: 2})
    header, found = read_stored(path)
    assert header == {"classes": ["AM", "FM"], "1": 2, "format": 2}
    torch.testing.assert_close(found, tensors)
    with pytest.raises(rffm.RffmError, match="no checkpoint of a pretraining run"):
        rffm.load_pretrained(path)
    flip_a_bit(path, path.read_bytes().index(b"AM"))
    with pytest.raises(DamagedError, match="checksum"):
        read_stored(path)
    write_stored(path, tensors, {})
    flip_a_bit(path, path.read_bytes().index(b"checksum"))
    with pytest.raises(DamagedError, match="checksum"):
        read_stored(path)
    with pytest.raises(rffm.RffmError, match="could not be read: No such file"):
        read_stored(tmp_path / "b")


def test_a_stored_file_has_the_mode_of_any_new_file(tmp_path):
    tmp_path.chmod(0o1777)
    (tmp_path / "plain").touch()
    write_stored(tmp_path / "stored", {}, {})
    assert (tmp_path / "stored").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_intact(tmp_path, unbroken, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stop(short(train__keep_checkpoints=1), tmp_path, at=4)
    before = contents(tmp_path / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(rffm.RffmError, match=r"0005.* No space left"):
        patch.setattr(checkpoint, "save_file", full)
        pretrain(short(train__keep_checkpoints=1), tmp_path, quiet=True)
    assert contents(tmp_path / "checkpoints") == before
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("output", ["full", "closed"])
def test_a_run_outlives_its_output(output, tmp_path, unbroken):
    reader, writer = os.pipe()
    os.close(reader)
    with (
        os.fdopen(writer, "w") as closed,
        Path("/dev/full").open("w") as full,
        contextlib.redirect_stdout(full if output == "full" else closed),
    ):
        pretrain(short(), tmp_path)
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("key", ["seed", "model.layers", "optimizer.learning_rate", "data.batch_size"])
def test_another_run_in_the_folder_is_refused_by_key(key, unbroken):
    before = contents(unbroken)
    with pytest.raises(rffm.ConfigError, match=f"already holds a run.*\n  {key}: was .*, and is now 2"):
        pretrain(short(**{key: 2}), unbroken, quiet=True, allow=["model"])
    assert contents(unbroken) == before


def test_what_may_change_and_what_may_be_allowed_to(tmp_path):
    stop(short(), tmp_path)
    config = short(backend="reference", device="cpu", train__micro_batch_tokens=12, optimizer__betas=[0.5, 0.6])
    pretrain(config, tmp_path, quiet=True, allow=["optimizer.betas"])
    assert open_checkpoint(tmp_path).optimizer_state()["param_groups"][0]["betas"] == [0.5, 0.6]
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize("kind", ["new", "missing", "changed"])
def test_other_data_is_refused_and_moved_data_is_not(kind, tmp_path):
    run, data = tmp_path / "run", write_recordings(tmp_path / "data")
    stop(short(), run, data)
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copyfile)
    match kind:
        case "new":
            shutil.copy(data / "0.cu8", data / "03.cu8")
        case "missing":
            (data / "3.cu8").unlink()
        case "changed":
            flip_a_bit(data / "3.cu8", 777)
    with pytest.raises(rffm.ConfigError, match=rf"data: {kind}.*3\.cu8\n.*--allow data"):
        pretrain(short(), run, data, quiet=True)
    with pytest.raises(rffm.ConfigError, match=r"adding --allow data\.remove_carrier$"):
        pretrain(short(data__remove_carrier=False), run, data, quiet=True, allow="data")
    assert pretrain(short(), run, moved, quiet=True).checkpoint.exists()


def test_a_finished_run_refuses_changes_that_would_train_nothing_and_shows_no_stale_loss(tmp_path):
    run, data = tmp_path / "run", write_recordings(tmp_path / "data")
    for batches in 1, 2:
        pretrain(short(train__validation_batches=batches), run, data, quiet=True)
    assert [row["step"] for row in rows(run, "validation_loss")] == [5, 10, 10]
    (data / "3.cu8").unlink()
    before = contents(run)
    with pytest.raises(rffm.ConfigError, match=r"finished, so the change of data would train nothing.*train\.steps"):
        pretrain(short(), run, data, quiet=True, allow="data")
    assert contents(run) == before
    pretrain(short(train__steps=15), run, data, quiet=True, allow="data")
    steps, values = curves_of(rows(run, "step"))["validation_loss"]
    assert steps[np.isnan(values)].tolist() == [10]  # a gap in the line


def test_a_resumed_run_never_validates_on_what_it_has_trained_on(tmp_path):
    """Without its one held-out recording, a source must give another, and has only those that were trained on."""
    run, data = tmp_path / "run", write_recordings(tmp_path / "data", range(900, 908))
    config = short(data__validation_share=0.001)
    stop(config, run, data, at=2)
    ((held_out, _, _),) = rffm.data.open_data([data], config)[1].source.segments
    held_out.path.unlink()
    assert rffm.data.open_data([data], config)[1]
    assert pretrain(config, run, data, quiet=True, allow="data").validation is None


def test_a_run_of_format_1_keeps_its_validation_set_and_never_validates_on_its_old_files(tmp_path):
    old = checkpoint.FORMAT_1["config"]["data"]
    config = rffm.load_config("mini", ["data.batch_size=4", "data.patches=16", "train.validation_batches=2"])
    generated = Data.of(*rffm.data.open_data([], config))
    assert generated.validation_set(config.with_data(**old)) == 1465090833  # as the first release logged it
    assert generated.validation_set(config) != 1465090833

    run, data, config = tmp_path / "run", write_recordings(tmp_path / "data", range(900, 908)), short().with_data(**old)
    stop(config, run, data, at=2)
    noted = json.loads((run / "data.json").read_text())
    (run / "data.json").write_text(json.dumps({key: noted[key] for key in ("digest", "files")}))
    assert pretrain(config, shutil.copytree(run, tmp_path / "copy"), data, quiet=True).validation
    (data / "0.cu8").unlink()  # which shuffles the others anew
    assert pretrain(config, run, data, quiet=True, allow="data").validation is None


def test_checkpoints_that_are_moved_before_the_first_is_due_are_missed(tmp_path):
    stop(short(), tmp_path, at=2)
    (tmp_path / "checkpoints").rename(tmp_path / "moved")
    with pytest.raises(rffm.RffmError, match="trained to step 2, and its checkpoints folder is gone"):
        pretrain(short(), tmp_path, quiet=True)


def test_missing_checkpoints_cost_no_metrics(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "checkpoints").rename(tmp_path / "moved")
    before = contents(run)
    with pytest.raises(rffm.RffmError, match="trained to step 10, and its checkpoints folder is gone"):
        pretrain(short(), run, quiet=True)
    assert contents(run) == before
    (run / "checkpoints").mkdir()
    stop(short(), run, at=2)
    assert (run / "earlier" / "metrics-to-step-10.jsonl").read_bytes() == before[run / "metrics.jsonl"]


def test_a_recording_that_fails_stops_the_run_with_a_checkpoint(tmp_path, monkeypatch, unbroken):
    def over(self, steps, *arguments):
        yield from map(self.at, range(1, 3))
        raise rffm.RecordingError("gone")

    with monkeypatch.context() as patch, pytest.raises(rffm.RecordingError, match="gone"):
        patch.setattr(rffm.data.Batches, "over", over)
        pretrain(short(), tmp_path, quiet=True)
    assert steps(tmp_path) == [2]
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


def test_a_validation_that_failed_is_made_up_for(tmp_path, monkeypatch, unbroken):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Validator, "__call__", lambda self: 1 / 0)
        pretrain(short(), tmp_path, quiet=True)
    assert steps(tmp_path) == [3, 5]
    pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("failing", [1, 2])
def test_a_folder_is_free_until_a_step_has_been_taken(failing, tmp_path):
    with before_step(failing, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        pretrain(short(), tmp_path, quiet=True)
    if failing == 1:
        assert pretrain(short(seed=1), tmp_path, quiet=True).checkpoint.exists()
    else:
        with pytest.raises(rffm.ConfigError, match="seed: was 0"):
            pretrain(short(seed=1), tmp_path, quiet=True)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "data.json"])
def test_files_that_are_not_a_runs_are_left_alone(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(rffm.RffmError, match="choose another folder"):
        pretrain(short(), tmp_path, quiet=True)
    assert (tmp_path / name).read_text() == "mine"


def test_a_second_live_run_is_refused(tmp_path, unbroken):
    def second(_):
        with pytest.raises(rffm.RffmError, match="in use by another run"):
            pretrain(short(model__name="never built"), tmp_path, quiet=True)

    with before_step(5, second):
        pretrain(short(), tmp_path, quiet=True)
    assert_same_end(tmp_path, unbroken)


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert pretrain(short(train__steps=1), tmp_path, quiet=True).checkpoint.exists()
    assert "without locks" in caplog.text


def test_a_run_holds_no_more_objects_late_than_early():
    """`python -m bench.run memory` counts bytes, over 5,000 steps."""
    counts = []

    def count(step):
        if step in (150, 470):  # at the same point of every cadence
            gc.collect()
            counts.append(sum(type(x) is not ProgressSample for x in gc.get_objects()))  # rich keeps the last 1,000

    config = short(
        train__steps=470,
        train__decay_share=0,
        train__checkpoint_every=80,
        train__validate_every=80,
        train__tensorboard="auto",
    )
    run_with(config, [], count)
    assert counts[1] - counts[0] < 160  # half an object a step


def test_tensorboard_has_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stop(short(train__tensorboard="true"), tmp_path, at=7)
    checkpoint_path(tmp_path, 7).unlink()
    time.sleep(1)  # TensorBoard orders its files by the whole second in their names
    pretrain(short(train__tensorboard="true"), tmp_path, quiet=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss")] == [(x["step"], x["loss"]) for x in rows(tmp_path)]
    assert [x.step for x in events.Scalars("linear_predictor_loss")] == [5, 10]
