"""A folder of results appears completely or not at all, however its writer ends."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from rffm import cli
from rffm.errors import RffmError
from rffm.files import new_folder


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def write(out, names="abc"):
    with new_folder(out) as folder:
        for name in names:
            (folder / name).write_text(name)


def test_what_a_kill_leaves_at_any_moment_does_not_block_the_same_command(tmp_path, monkeypatch):
    """A copy of the folder is what SIGKILL would leave: its files, and no lock."""
    out, killed, rename = tmp_path / "out", [], Path.rename

    def kill():
        killed.append(shutil.copytree(out, tmp_path / f"killed-{len(killed)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: (kill(), rename(*paths)))
        with new_folder(out) as folder:
            kill()
            for name in "xyz":
                (folder / name).write_text(name)
    assert [len(listed(left)) for left in killed] == [1, 1, 2, 3]

    (mine := killed[-1] / "notes.txt").write_text("mine")
    with pytest.raises(RffmError, match="not an empty folder"):
        write(killed[-1])
    mine.unlink()
    for left in killed:
        write(left)
        assert listed(left) == ["a", "b", "c"]


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    with new_folder(tmp_path) as folder:
        (folder / "first").touch()
        with pytest.raises(RffmError, match="in use"):
            write(tmp_path)
    assert listed(tmp_path) == ["first"]


def test_sigterm_removes_a_command_s_partial_results(tmp_path, monkeypatch):
    monkeypatch.setattr("rffm.data.generated.generate", lambda *_: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(sys, "argv", ["rffm", "synth", "--out", str(tmp_path / "out")])
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit, match="143"):
            cli.main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert not listed(tmp_path)


@pytest.mark.parametrize(
    ("failure", "message"), [(lambda: torch.empty(1 << 60), "out of memory"), (lambda: os.read(-1, 1), "Bad file")]
)
def test_any_command_names_a_lack_of_memory_or_a_broken_stream(failure, message, monkeypatch):
    monkeypatch.setattr(cli, "app", lambda **_: failure())
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        cli.main()
