"""Which back end runs an op, and why.

A back end's name resolves to a variant: the name alone, or "name:pins" where the back end has more than one way. An op
that is given a variant runs exactly that, unchecked. The pins are `default`, tile numbers, `plain` for a block that
composes the small ops, and `cudnn` for the reference attention.
"""

import functools
import hashlib
import importlib
import logging
import operator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from torch.distributed import Store

KERNEL_BACKENDS = {"cuda": "triton", "cpu": "cpu"}  # what `auto` tries first on each kind of device
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TUNED_DEVICES = {"cuda"}
# On fewer elements than these, calling a C++ kernel takes longer than the few torch calls that it replaces.
FEWEST_ELEMENTS = {"add_rms_norm": 1 << 15, "project": 1 << 13, "swiglu": 1 << 17}

log = logging.getLogger("rffm_kernels")


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run."""


class Choice(NamedTuple):
    backend: str
    reason: str


class Sizes(NamedTuple):
    """A class of shapes that share one variant. An op leaves at zero what does not matter to it."""

    width: int = 0
    query_heads: int = 0
    kv_heads: int = 0
    head_width: int = 0
    feed_forward: int = 0
    patch_elements: int = 0
    row: int = 0  # of a flat buffer
    tokens: int = 0  # see token_class
    length: int = 0  # see length_class


@dataclass
class Verdict:
    """The variant to run and, where the op was tuned, what was found of each candidate."""

    variant: str
    errors: dict[str, float] = field(default_factory=dict)  # of those that agree with the reference
    seconds: dict[str, float] = field(default_factory=dict)  # forward and backward, where there was a choice
    rejected: dict[str, str] = field(default_factory=dict)  # and why


verdicts: dict[tuple[str, str, torch.device, torch.dtype, Sizes], Verdict] = {}  # all that this process has needed
_store: "Store | None" = None


def share_verdicts(store: "Store | None") -> None:
    """From now on, run each op as the first process to tune it chose to, of those that share this store."""
    global _store
    _store = store
    verdicts.clear()


def token_class(tokens: int) -> int:
    """Few enough that the tiles barely fill a GPU, or too many for its cache."""
    return 4096 if tokens <= 16384 else 32768


def length_class(tokens: int, sequences: int, max_length: int) -> int:
    """Near the mean length, and negative where more than an eighth of a padded batch would be padding."""
    length = 64
    while length < 4096 and tokens > 2 * length * sequences:
        length *= 4
    return length if 8 * tokens >= 7 * sequences * max_length else -length


@functools.cache
def choose_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32, head_width: int = 0) -> Choice:
    """Resolve `auto`, `triton`, `cpu` or `reference` for tensors of this kind. Only `auto` falls back."""
    if name == "auto":
        best = KERNEL_BACKENDS.get(device.type, "cpu")
        if obstacle := _obstacle(best, device, dtype, head_width):
            say_once(f"Using the reference back end, because {obstacle}")
            return Choice("reference", obstacle)
        return Choice(best, importlib.import_module(f"rffm_kernels.{best}").describe())
    if name not in ("triton", "cpu", "reference"):
        raise BackendError(f"unknown back end {name!r}: choose auto, triton, cpu or reference")
    if name != "reference" and (obstacle := _obstacle(name, device, dtype, head_width)):
        raise BackendError(obstacle)
    return Choice(name, "asked for by name")


def variant_for(op: str, name: str, like: torch.Tensor, **sizes: int) -> str:
    """How to run `op`. Under the compiler this is decided once, as the graph is traced."""
    if torch.autograd.forward_ad._current_level >= 0 and name != "reference":  # the kernels would give zeros
        if name != "auto":
            raise BackendError(f"the {name} back end has no forward-mode derivatives")
        return "reference"
    if ":" in name:
        return name
    eager_on_cpu = like.is_cpu and not torch.compiler.is_compiling()
    if name == "auto" and eager_on_cpu and like.numel() < FEWEST_ELEMENTS.get(op, 0):
        return "reference"
    return _constant_variant(op, name, like.device, like.dtype, **{key: operator.index(x) for key, x in sizes.items()})


def _constant_variant(op: str, name: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> str:
    return verdict_for(op, name, device, dtype, Sizes(**sizes)).variant


# All that `torch.compiler.assume_constant_result` does, apart from importing the compiler, which takes a second.
_constant_variant._dynamo_marked_constant = True  # type: ignore[attr-defined]


def verdict_for(op: str, name: str, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Verdict:
    if (key := (op, name, device, dtype, sizes)) not in verdicts:
        verdicts[key] = _decide(*key)
    return verdicts[key]


def _decide(op: str, name: str, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Verdict:
    backend = choose_backend(name, device, dtype).backend
    if op.endswith("_block") and backend != "reference":
        if not importlib.import_module(f"rffm_kernels.{backend}").fuses(dtype, sizes.head_width):
            return Verdict(f"{name}:plain")
    elif op == "causal_attention":
        backend = choose_backend(name, device, dtype, sizes.head_width).backend
    if backend != "triton" or op == "project" or device.type not in TUNED_DEVICES:
        return Verdict(backend)
    verdict = importlib.import_module("rffm_kernels.tuning").tune(op, name, device, dtype, sizes)
    if _store is None:
        return verdict
    # Ranks meet a class of shapes at different steps, or never, so none may wait for another here.
    first = _store.compare_set(f"verdict {op} {name} {dtype} {sizes}", "", verdict.variant).decode()
    if first in verdict.rejected:
        raise BackendError(f"another rank runs {op} as {first}, which on {device} {verdict.rejected[first]}")
    return replace(verdict, variant=first)


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    try:
        obstacle = importlib.import_module(f"rffm_kernels.{name}").obstacle(device, head_width)
    except ImportError as error:
        obstacle = str(error)
    if dtype not in KERNEL_DTYPES:
        obstacle = f"it takes float32, bfloat16 or float16, not {dtype}"
    return obstacle and f"the {name} back end cannot run: {obstacle}"


@functools.cache
def say_once(line: str) -> None:
    log.warning(line)


@functools.cache
def fingerprint() -> str:
    """Changes with this package's source. It keys whatever is cached on disk."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
