"""A run's folder: its settings, its metrics and its checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml

from rffm.checkpoint import checkpoints, save_checkpoint
from rffm.config import Config
from rffm.errors import RffmError
from rffm.objectives import Task


class RunFolder:
    """Creating it claims the folder. What an earlier run left there is never overwritten."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.config, self.metrics = path, config, path / "metrics.jsonl"
        self._settings = path / "config.yaml"
        taken = RffmError(f"{path} already holds a run or a config.yaml; choose another folder, or remove this one")
        if checkpoints(path) or self._settings.exists():
            raise taken
        try:
            path.mkdir(parents=True, exist_ok=True)
            if self.metrics.exists():
                raise taken
            self.metrics.touch(exist_ok=False)  # of two runs that start together, one fails here
            self._settings.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
        except OSError as error:
            raise RffmError(f"{path} cannot be the run's folder: {error.strerror}") from error

    def log(self, **row: Any) -> None:
        try:
            with self.metrics.open("a") as file:
                print(json.dumps(row), file=file)
        except OSError as error:
            raise RffmError(f"{self.metrics} could not be written: {error.strerror}") from error

    def save(self, step: int, task: Task, optimizer: torch.optim.Optimizer) -> Path:
        path = save_checkpoint(self.path, step, task, optimizer, self.config)
        for old in checkpoints(self.path)[: -self.config.train.keep_checkpoints]:
            old.unlink()
        return path

    def release_if_unused(self) -> None:
        """A run that failed before its first step leaves the folder free for the next try."""
        if self.metrics.exists() and not self.metrics.stat().st_size:
            self._settings.unlink(missing_ok=True)
            self.metrics.unlink()
