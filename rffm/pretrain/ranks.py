"""The processes of a run, and how they agree.

Everything but the gradients travels by `gather`. A rank that fails sends its error there in place of a value, and the
others meet it at their next `gather`, whichever that is. So no rank waits for one that has given up.
"""

import atexit
import contextlib
import functools
import os
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rffm.checkpoint import Checkpoint
from rffm.config import Config
from rffm.errors import ConfigError, Interrupted, LostRankError, NonFiniteError, RffmError
from rffm_kernels.backends import share_tunings
from rffm_kernels.torch_internals import default_store

T = TypeVar("T")


class Ranks:
    """With no group, one process alone."""

    def __init__(self, group: Any = None) -> None:
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if group else (0, 1)
        self._gloo, self._agreed, self._lost = group, False, False

    def share_of(self, examples: int, group: int = 1) -> slice:
        """Return this rank's examples of a batch, in whole groups. There may be none."""
        groups = -(-examples // group)
        return slice(*(min(examples, -(-rank * groups // self.size) * group) for rank in (self.rank, self.rank + 1)))

    def take_gpu(self, config: Config) -> None:
        if self.size == 1 or "cpu" in (config.device, config.backend) or not torch.cuda.is_available():
            return
        if ":" in config.device:
            raise ConfigError(f"device: each rank takes a GPU of its own, so give cuda in place of {config.device}")
        if (local := int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))) >= torch.cuda.device_count():
            raise RffmError(f"this machine has more ranks than its {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(local)

    def gather(self, value: T) -> list[T]:
        return self._exchange(value, None)

    def add_up(self, tensor: Tensor) -> None:
        """Only straight after a `gather`."""
        with self._connected():
            if self.size > 1:
                dist.all_reduce(tensor, group=self._nccl if tensor.is_cuda else self._gloo)

    def from_first(self, checkpoint: Checkpoint | None) -> Checkpoint:
        """Rank 0's checkpoint, so that no other needs to see the run's folder."""
        outline = checkpoint and (checkpoint.header, {name: x.to("meta") for name, x in checkpoint.tensors.items()})
        header, shapes = self.gather(outline)[0] or ({}, {})
        if checkpoint is None:
            checkpoint = Checkpoint(header, {name: torch.empty_like(x, device="cpu") for name, x in shapes.items()})
        with self._connected():
            for name in shapes if self.size > 1 else ():
                dist.broadcast(checkpoint.tensors[name], 0, self._gloo)
        return checkpoint

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """All ranks enter this block together, and leave it with the same error or with none."""
        self.gather(None)
        try:
            yield
            self.gather(None)
        except (Exception, Interrupted) as error:
            if not (self._agreed or self._lost):
                with contextlib.suppress(LostRankError):  # this rank's own error says more
                    self._exchange(None, error)
            raise
        finally:
            self._agreed = False

    def leave(self) -> None:
        """End gloo's threads. One that is still freeing a tensor as Python exits would abort the process."""
        with contextlib.suppress(ValueError):  # the program has destroyed all groups already
            dist.destroy_process_group(self._gloo)
        del self._gloo  # the last reference

    def _exchange(self, value: T, error: BaseException | None) -> list[T]:
        if self.size == 1:
            return [value]
        foreign = error is not None and not isinstance(error, RffmError | Interrupted)
        messages: list[Any] = [None] * self.size
        sent = RffmError(f"{type(error).__name__}: {error}") if foreign else error
        with self._connected():
            dist.all_gather_object(messages, (value, sent), self._gloo)
        if not (failed := [rank for rank, (_, failure) in enumerate(messages) if failure is not None]):
            return [value for value, _ in messages]
        self._agreed, first = True, messages[failed[0]][1]
        if error is not None and foreign:
            raise error  # a bug keeps its traceback, on the rank that met it
        if isinstance(first, RffmError):
            first.echo = self.rank > 0
            if failed[0] > 0 and not isinstance(first, NonFiniteError):
                first.args = (f"rank {failed[0]}: {first}",)
        raise first from error

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._lost = True
            raise LostRankError(f"rank {self.rank} {_explain(error)}") from error

    @functools.cached_property
    def _nccl(self) -> Any:
        return dist.new_group(backend="nccl")


def _explain(error: RuntimeError) -> str:
    """Describe a failed collective. Gloo gives the cause in its first sentence, and NCCL in its last."""
    text = " ".join(str(error).partition("\nException raised from")[0].split())
    if "nccl" not in text.lower():
        cause = re.sub(r"^\[.*?\] ", "", text).partition(". ")[0]  # without the source line
        return f"has lost another rank ({cause:.200})"
    text = re.sub(r"^NCCL error in: \S+ ", "", text).rstrip(".")
    advice = ". NCCL needs more shared memory than a container has by default: give Docker --shm-size=1g or --ipc=host"
    return f"failed in NCCL: {text}{advice if '/dev/shm' in text else ''}"


@functools.cache
def join_ranks() -> Ranks:
    """The ranks that torchrun has started, or those of a process group that already exists."""
    if not (dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1)):
        return Ranks()
    try:
        if dist.is_initialized():
            store = default_store()
        else:
            store, rank, size = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(_attempt(dist.PrefixStore("rffm", store), rank, size), store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        ranks = Ranks(dist.new_group(backend="gloo"))  # not the default one, which torch's modules keep alive
    except (RuntimeError, ValueError) as error:
        raise RffmError(f"WORLD_SIZE is set, but the ranks could not meet: {error}") from error
    atexit.register(ranks.leave)
    share_tunings(store)
    return ranks


def _attempt(store: "dist.Store", rank: int, size: int) -> str:
    """A new name that all ranks of this start share.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and each machine counts restarts alone.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answers/{own}").decode()
        store.set(f"{name}/{rank}", "heard")
        return name
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{own}/{other}"]):  # at first, the question may be a dead rank's
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} has not started")
            store.set(f"answers/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.002)
    return own
