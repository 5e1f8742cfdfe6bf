"""Which back end runs an op, in which variant, and why."""

import functools
import hashlib
import json
import logging
import operator
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rffm_kernels.torch_internals import is_transformed
from rffm_kernels.variants import DEFAULT, Measurement, Problem, Sizes, Tile, Variant

if TYPE_CHECKING:
    from torch.distributed import Store

KERNEL_BACKENDS = {"cuda": "triton", "cpu": "cpu"}  # what `auto` tries first on each kind of device
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TUNED_DEVICES = {"cuda"}
UNTUNED_OPS = {"project", "convolve", "relu_norm", "gru"}  # they have no Triton kernel
# On fewer elements than these, calling a C++ kernel takes longer than the few torch calls that it replaces.
FEWEST_ELEMENTS = {"add_rms_norm": 1 << 15, "project": 1 << 13, "swiglu": 1 << 17}

log = logging.getLogger("rffm_kernels")


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run."""


class Choice(NamedTuple):
    backend: str
    reason: str


class Tuning(NamedTuple):
    """The variant to run and, where the op was autotuned, what was measured of each candidate."""

    variant: Variant
    measured: dict[Variant, Measurement]


tunings: dict[tuple[str, Problem], Tuning] = {}  # all that this process has needed, by the back end asked for
_store: "Store | None" = None


def share_tunings(store: "Store | None") -> None:
    """From now on, run each op as the first process to autotune it chose to, of those that share this store."""
    global _store
    _store = store
    tunings.clear()


@functools.cache
def choose_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32, head_width: int = 0) -> Choice:
    """Resolve `auto`, `triton`, `cpu` or `reference` for tensors of this kind. Only `auto` falls back."""
    if name == "auto":
        best = KERNEL_BACKENDS.get(device.type, "cpu")
        if obstacle := _obstacle(best, device, dtype, head_width):
            warn_once(f"Using the reference back end, because {obstacle}")
            return Choice("reference", obstacle)
        return Choice(best, _package(best).describe())
    if name not in ("triton", "cpu", "reference"):
        raise BackendError(f"unknown back end {name!r}: choose auto, triton, cpu or reference")
    if name != "reference" and (obstacle := _obstacle(name, device, dtype, head_width)):
        raise BackendError(obstacle)
    return Choice(name, "asked for by name")


def variant_for(op: str, name: str | Variant, like: torch.Tensor, **sizes: int) -> str:
    """Return the handle of the variant that runs `op`: for an op with one variant, the name of its back end."""
    if not isinstance(name, str):
        return name.handle()
    if is_transformed() and name != "reference":  # the kernels would give zeros
        if name != "auto":
            raise BackendError(f"the {name} back end has no forward-mode derivatives, and none under torch.func")
        return "reference"
    eager_on_cpu = like.is_cpu and not torch.compiler.is_compiling()
    if name == "auto" and eager_on_cpu and like.numel() < FEWEST_ELEMENTS.get(op, 0):
        return "reference"
    return _constant(_handle, op, name, like.device, like.dtype, **{key: operator.index(x) for key, x in sizes.items()})


def backend_for(name: str | Variant, device: torch.device) -> str:
    """Return the back end that `choose_backend` gives, in a way that compiles."""
    return _constant(_backend, name, device) if isinstance(name, str) else name.backend


def _constant(function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    if not torch.compiler.is_compiling():
        return function(*args, **kwargs)
    from rffm_kernels.constant import call_while_tracing

    return call_while_tracing(function, *args, **kwargs)


def _backend(name: str, device: torch.device) -> str:
    return choose_backend(name, device).backend


def _handle(op: str, name: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> str:
    if (key := (name, Problem(op, device, dtype, Sizes(**sizes)))) not in tunings:
        tunings[key] = _decide(*key)
    return tunings[key].variant.handle()


def _decide(name: str, problem: Problem) -> Tuning:
    op, device, dtype, sizes = problem
    backend = choose_backend(name, device, dtype, sizes.head_width if op == "causal_attention" else 0).backend
    is_block = op.endswith("_block") and backend != "reference"
    fallback = Variant(backend, fused=False) if is_block else Variant("reference")
    if is_block and not _package(backend).fuses(dtype, sizes.head_width):
        return Tuning(fallback, {})
    if backend != "triton" or op in UNTUNED_OPS or device.type not in TUNED_DEVICES:
        return Tuning(Variant(backend), {})

    from rffm_kernels.autotune import tune  # it needs Triton

    best, measured = tune(problem, name == "auto", fingerprint())
    if not best:
        failure = f"Triton's {op} {measured[DEFAULT].rejection}"
        if name != "auto" and not is_block:
            raise BackendError(failure)
        warn_once(f"{failure}; falling back to {'its unfused form' if is_block else 'the reference'}")
    return Tuning(_agree(name, problem, best or fallback, measured), measured)


def _agree(name: str, problem: Problem, own: Variant, measured: dict[Variant, Measurement]) -> Variant:
    """Return the first rank's choice. Ranks meet a problem at different steps, or never, so none waits for another."""
    if _store is None:
        return own
    key = f"tuning {name} {problem.op} {problem.dtype} {problem.sizes}"
    *flags, tiles = json.loads(_store.compare_set(key, "", json.dumps(own)))
    first = Variant._make([*flags, tuple((kernel, Tile(*tile)) for kernel, tile in tiles)])
    if rejection := measured.get(first, Measurement()).rejection:
        raise BackendError(f"another rank runs {problem.op} as {first}, which on {problem.device} {rejection}")
    return first


def _package(name: str) -> ModuleType:
    """Import a back end, which may be missing."""
    if name == "triton":
        import rffm_kernels.triton as package
    else:
        import rffm_kernels.cpu as package  # type: ignore[no-redef]
    return package


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    try:
        obstacle = _package(name).obstacle(device, head_width)
    except ImportError as error:
        obstacle = str(error)
    if dtype not in KERNEL_DTYPES:
        obstacle = f"it takes float32, bfloat16 or float16, not {dtype}"
    return obstacle and f"the {name} back end cannot run: {obstacle}"


@functools.cache
def warn_once(line: str) -> None:
    log.warning(line)


@functools.cache
def fingerprint() -> str:
    """Return a hash of this package's source. It keys whatever is cached on disk."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
