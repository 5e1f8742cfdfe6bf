"""The stored format: one safetensors file, with JSON in its header. Loading it executes nothing."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rffm.config import Config, validate
from rffm.errors import RffmError
from rffm.models import CausalPatchModel
from rffm.objectives import Task, build_task

FORMAT_VERSION = 1


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-*.safetensors"), key=lambda path: (len(path.name), path.name))


def save_checkpoint(run: Path, step: int, task: Task, optimizer: torch.optim.Optimizer, config: Config) -> Path:
    """The file appears under its name only once it is whole and on disk."""
    tensors = {f"task.{name}": tensor for name, tensor in task.state_dict().items()}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        name = f"optimizer.{len(tensors)}"
        tensors[name] = tensor
        return {"tensor": name}

    header = {
        "format": FORMAT_VERSION,
        "step": step,
        "config": config.model_dump(),
        "optimizer": optimizer.state_dict(),
    }
    metadata = {"rffm": json.dumps(header, default=set_aside)}
    path = run / "checkpoints" / f"step-{step:08d}.safetensors"
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        copies = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
        save_file(copies, partial, metadata)
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        return partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise RffmError(f"{path} could not be written: {error}") from error


def load_pretrained(path: str | Path, device: str = "auto", backend: str = "auto") -> CausalPatchModel:
    """The model, in eval mode, from a checkpoint or from the newest one in a run's folder."""
    return load_task(path, device, backend).model


def load_task(path: str | Path, device: str = "auto", backend: str = "auto") -> Task:
    """The same with its objective, which holds the prediction head."""
    path = Path(path)
    if path.is_dir():
        if not (found := checkpoints(path)):
            raise RffmError(f"{path} holds no checkpoint")
        path = found[-1]
    header, weights = _read(path)
    task = build_task(validate(header["config"] | {"device": str(device), "backend": backend}))
    try:
        task.load_state_dict(weights)
    except RuntimeError as error:
        raise RffmError(f"{path}: its weights do not fit the model that it describes: {error}") from error
    return task.eval()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["rffm"])
            if header["format"] > FORMAT_VERSION:
                raise RffmError(f"{path} has format {header['format']}, from a newer rffm; upgrade to open it")
            names = [name for name in file.keys() if name.startswith("task.")]  # noqa: SIM118
            return header, {name.removeprefix("task."): file.get_tensor(name) for name in names}
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise RffmError(f"{path} is no whole rffm checkpoint: {error}") from error
