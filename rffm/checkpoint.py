"""The stored format: one safetensors file, with JSON in its header. Loading it executes nothing."""

import contextlib
import json
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rffm.config import Config, load_config, validate
from rffm.config.loading import merged, overridden
from rffm.config.schema import Description
from rffm.errors import ConfigError, DamagedError, RffmError
from rffm.files import atomically
from rffm.models import CausalPatchModel
from rffm.objectives import Task, build_model, build_task

M = TypeVar("M", bound=nn.Module)

SHIPPED = {path.stem: path for path in (Path(__file__).parent / "weights").glob("*.safetensors")}
FORMAT_VERSION = 2
# What format 1 did, for each later setting and card field whose default does otherwise. A resumed run keeps these.
FORMAT_1: dict[str, Any] = {
    "config": {
        "data": {"replace_metadata": False, "split": "shuffle", "skip": "nothing", "remove_dc": False},
    },
    "classifier": {"remove_dc": False, "inputs": "faint clips"},
}


def write_stored(path: str | Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write tensors and a JSON header, to which it adds `format` and `checksum`."""
    dense = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    owners = Counter(x.untyped_storage().data_ptr() for x in dense.values())  # safetensors refuses tied tensors
    dense = {name: x.clone() if owners[x.untyped_storage().data_ptr()] > 1 else x for name, x in dense.items()}
    header = json.loads(json.dumps({**header, "format": FORMAT_VERSION}))  # as a reader will see it
    with atomically(Path(path)) as partial:
        save_file(dense, partial, {"rffm": json.dumps({**header, "checksum": _checksum(header, dense)})})


def read_stored(path: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header, in the current format, and the tensors, on the CPU."""
    with _opened(path) as (header, file):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.pop("checksum", None) != _checksum(header, tensors):
            raise ValueError("its contents do not match its checksum")
    return _upgraded(header), tensors


def read_header(path: str | Path) -> dict[str, Any]:
    """Return the header alone, without verifying the checksum."""
    with _opened(path) as (header, _):
        return _upgraded(header)


def is_stored(path: str | os.PathLike[str]) -> bool:
    """Whether a file of this format is there."""
    with contextlib.suppress(OSError, SafetensorError):
        if Path(path).is_file():
            with safe_open(path, "pt") as file:
                return "rffm" in (file.metadata() or {})
    return False


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        Path(path).open("rb").close()  # a file that is out of reach is not damaged
        with safe_open(path, "pt") as file:
            if "rffm" not in (metadata := file.metadata() or {}):
                raise ValueError("it is a safetensors file without rffm's header")
            header = json.loads(metadata["rffm"])
            if header["format"] > FORMAT_VERSION:
                raise RffmError(f"{path} has format {header['format']}, from a newer rffm; upgrade to open it")
            yield header, file
    except OSError as error:
        raise RffmError(f"{path} could not be read: {error.strerror or error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged, or is no rffm checkpoint: {error}") from error


def _upgraded(header: dict[str, Any]) -> dict[str, Any]:
    return merged({key: added for key, added in FORMAT_1.items() if key in header}, header)


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    crc = zlib.crc32(json.dumps(header).encode())
    for name, x in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {x.dtype} {tuple(x.shape)}".encode(), crc)
        crc = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, crc) if x.numel() else crc
    return crc


class Checkpoint(NamedTuple):
    """A run after `step` steps. Batches and random draws follow from the seed and the step, so that is all of it."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of(
        cls, step: int, task: nn.Module, optimizer: torch.optim.Optimizer, config: Config, **more: Any
    ) -> "Checkpoint":
        """Return a copy on the CPU, which later steps leave alone."""
        tensors = {f"task.{name}": tensor for name, tensor in task.state_dict().items()}

        def set_aside(tensor: Tensor) -> dict[str, str]:
            name = f"optimizer.{len(tensors)}"
            tensors[name] = tensor
            return {"tensor": name}

        header = {"step": step, "config": config.model_dump(), "optimizer": optimizer.state_dict(), **more}
        header = json.loads(json.dumps(header, default=set_aside))
        copies = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
        for name, _ in task.named_parameters():
            weight = copies[f"task.{name}"]
            if not (weight.sum().isfinite() or weight.isfinite().all()):  # the sum is quicker, and may overflow
                raise RffmError(f"step {step} was not saved, because {name} holds NaN or infinity")
        return cls(header, copies)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        header, tensors = read_stored(path)
        if not header.keys() >= {"step", "config"}:
            raise RffmError(f"{path} is an rffm file, but no checkpoint of a pretraining run")
        return cls(header, tensors)

    @property
    def step(self) -> int:
        return self.header["step"]

    @property
    def config(self) -> Config:
        return validate(self.header["config"])

    @property
    def checksum(self) -> int:
        return _checksum({}, self.tensors)

    def load_weights(self, module: nn.Module, prefix: str = "task.") -> None:
        weights = {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            raise RffmError(f"the checkpoint's weights do not fit the model that it describes: {error}") from error

    def hand_down(self, task: Task, config: Config) -> None:
        """Give a new run's task the model's weights, and those of the objective's heads that it has too."""
        if differing := [key for key, x in self.config.model if key != "recompute" and x != getattr(config.model, key)]:
            settings = ", ".join(f"model.{key}={getattr(self.config.model, key)}" for key in differing)
            raise ConfigError(f"train.start_from: {config.train.start_from} is another model, with {settings}")
        self.load_weights(task.model, "task.model.")
        for name, own in task.state_dict().items():
            if (stored := self.tensors.get(f"task.{name}")) is not None and stored.shape == own.shape:
                own.copy_(stored)

    def optimizer_state(self) -> dict[str, Any]:
        """Return the optimizer's state_dict. Its tensors are the checkpoint's own, and may be mapped from its file."""

        def put_back(entry: dict[str, Any]) -> Any:
            return self.tensors[entry["tensor"]] if entry.keys() == {"tensor"} else entry

        stored = json.loads(json.dumps(self.header["optimizer"]), object_hook=put_back)
        return stored | {"state": {int(key) if key.isdigit() else key: x for key, x in stored["state"].items()}}


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.safetensors"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    found = (run / "checkpoints").glob("step-*.safetensors")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.stem)), key=step_of)


def warn_skipped(path: Path, error: DamagedError) -> None:
    logging.getLogger("rffm").warning("%s. Skipping it.", error)


def intact(paths: list[Path], damaged: Callable[[Path, DamagedError], None] = warn_skipped) -> Iterator[Checkpoint]:
    """Yield the checkpoints that are intact, newest first."""
    for path in reversed(paths):
        try:
            yield Checkpoint.read(path)
        except DamagedError as error:
            damaged(path, error)


def locate(path: str | Path) -> Path:
    """Return the path, or the weights that come with rffm under that name if it is no file and holds no run."""
    own = Path(path)
    return own if own.is_file() or (own / "checkpoints").exists() else SHIPPED.get(str(path), own)


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Return a checkpoint, or the newest intact one in a run's folder. Its `.config` has the run's settings."""
    if not (path := locate(path)).is_dir():
        return Checkpoint.read(path)
    paths = checkpoints(path) or (checkpoints(path.parent) if path.name == "checkpoints" else [])
    if (newest := next(intact(paths), None)) is None:
        raise RffmError(f"{path} holds no checkpoint{' that is intact' if paths else ''}")
    return newest


def load_pretrained(path: str | Path | Checkpoint, device: str = "auto", backend: str = "auto") -> CausalPatchModel:
    """Return the model, in eval mode, from a checkpoint or from the newest intact one in a run's folder."""
    return _load(build_model, "task.model.", path, device, backend)


def load_task(path: str | Path | Checkpoint, device: str = "auto", backend: str = "auto") -> Task:
    """Return the model with its objective, which holds the prediction head and must be registered."""
    return _load(build_task, "task.", path, device, backend)


def _load(build: Callable[..., M], prefix: str, path: str | Path | Checkpoint, device: str, backend: str) -> M:
    checkpoint = path if isinstance(path, Checkpoint) else open_checkpoint(path)
    config = validate(checkpoint.header["config"] | {"device": str(device), "backend": backend})
    checkpoint.load_weights(module := build(config, initialize=False), prefix)
    return module.eval()


def continued_config(parent: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Return the settings of a new run from `parent`'s weights: `mini`'s schedule, and else the parent's own."""
    settings = _portable(open_checkpoint(parent).config)
    for key in "modulations", "channel", "replace_metadata", "split", "skip":  # they go with the parent's data
        del settings["data"][key]
    return validate(overridden(settings | {"train": load_config("mini").train.model_dump()}, overrides))


def export_weights(run: str | Path, out: str | Path, half: bool = False) -> None:
    """Write a run's weights and settings, without its optimizer's state or anything that names its recordings."""
    checkpoint = open_checkpoint(run)
    weights = {name: x for name, x in checkpoint.tensors.items() if name.startswith("task.")}
    if half:
        weights = {name: x.half() if x.is_floating_point() else x for name, x in weights.items()}
        if overflowed := [name for name, x in weights.items() if not x.isfinite().all()]:
            raise RffmError(f"{overflowed[0]} does not fit float16, so export it without --half")
    write_stored(out, weights, {"step": checkpoint.step, "config": _portable(checkpoint.config)})


def _portable(config: Config) -> dict[str, Any]:
    """Return the settings without those that are about the user's machine, files or receiver."""
    machine = {"device": True, "precision": True, "backend": True, "compile": True}
    own = {"data": {"paths", "sources", *Description.model_fields}, "train": {"start_from"}}
    return config.model_dump(exclude={**machine, **own})
