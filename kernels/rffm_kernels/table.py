"""One table of the ops. It drives the equivalence tests and the microbenchmarks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import rffm_kernels as ops


class Draw:
    """Seeded random arguments. Activations have the type under test; weights are float32, as master weights are."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)

    def constant(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def activation(self, *shape: int) -> Tensor:
        return self.constant(*shape).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        noise = self.constant(*shape, dtype=torch.float32)
        return (1 + noise / 4 if len(shape) == 1 else noise * shape[-1] ** -0.5).requires_grad_()

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def _norm(draw: Draw, shape: Sequence[int], update: bool = True) -> tuple:
    return draw.activation(*shape), draw.activation(*shape) if update else None, draw.weight(shape[-1])


def _rope(draw: Draw, tokens: int, query_heads: int, kv_heads: int, width: int) -> tuple:
    q, k = draw.activation(tokens, query_heads, width), draw.activation(tokens, kv_heads, width)
    positions = torch.arange(tokens, device=draw.device) * 37 % 4099
    return q, k, draw.weight(width), draw.weight(width), *ops.rope_tables(positions, width)


def _attention(draw: Draw, lengths: list[int], query_heads: int, kv_heads: int, width: int, filler: int = 0) -> tuple:
    q, k, v = (draw.activation(sum(lengths) + filler, heads, width) for heads in (query_heads, kv_heads, kv_heads))
    for x in q, k, v:
        x.detach()[sum(lengths) :] = math.nan
    return q, k, v, draw.tensor([0, *accumulate(lengths)], torch.int32), max([1, *lengths])


def _swiglu(draw: Draw, shape: Sequence[int]) -> tuple:
    return draw.activation(*shape), draw.activation(*shape)


def _project(draw: Draw, shape: Sequence[int], sizes: Sequence[int]) -> tuple:
    return draw.activation(*shape), [draw.weight(size, shape[-1]) for size in sizes]


def _patch_mse(draw: Draw, shape: Sequence[int], holes: bool = True) -> tuple:
    prediction, target = draw.activation(*shape), draw.constant(*shape, dtype=torch.float32) * 3 + 1
    mask = draw.constant(*shape) > (2 * draw.constant(*shape[:-1], 1) if holes else -math.inf)
    prediction.detach()[~mask], target[~mask] = math.nan, math.nan
    return prediction, target, mask


def _norms(draw: Draw, shapes: Sequence[Sequence[int]]) -> tuple:
    return ([draw.constant(*shape) for shape in shapes],)


def _adamw(draw: Draw, shapes: Sequence[Sequence[int]], max_norm: float = 1.0, proceed: bool = True) -> tuple:
    parameters, gradients, means, roots = ([draw.constant(*shape) for shape in shapes] for _ in range(4))
    squares = [root.square() + 0.1 for root in roots]
    steps = [draw.tensor(3.0 * i) for i in range(len(shapes))]
    settings = draw.tensor([[0.3 / (1 + i), 0.9, 0.99, 1e-2, 0.5] for i in range(len(shapes))], torch.float64)
    return (
        parameters,
        gradients,
        means,
        squares,
        steps,
        settings,
        draw.tensor(max_norm, torch.float64),
        draw.tensor(proceed),
    )


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    arguments: Callable[..., tuple]  # from a Draw and one of the rows below
    cases: dict[str, tuple]  # small and awkward, for tests
    workload: Callable[[int, int], tuple]  # as in the `small` preset, from a batch size and a length
    always_float32: tuple[int, ...] = ()  # arguments that keep their type even beside float64

    @property
    def name(self) -> str:
        return self.function.__name__


_SMALL_LAYER = [(384, 384), (128, 384), (128, 384), (384, 384), (1024, 384), (1024, 384), (384, 1024), (384,), (64,)]
_ODD_TENSORS = [(129, 131), (), (0,), (7,), (4096,)]

OPS = [
    Op(
        ops.add_rms_norm,
        _norm,
        {
            "odd": ((3, 47, 101),),
            "model": ((9, 384),),
            "wide": ((3, 5000),),
            "no update": ((5, 64), False),
            "one": ((1, 3),),
            "empty": ((0, 8),),
        },
        lambda batch, length: ((batch * length, 384),),
    ),
    Op(
        ops.qk_norm_rope,
        _rope,
        {
            "odd": (71, 3, 1, 22),
            "width 32": (19, 4, 4, 32),
            "width 64": (19, 6, 2, 64),
            "width 128": (5, 4, 2, 128),
            "one": (1, 1, 1, 4),
            "empty": (0, 2, 1, 32),
        },
        lambda batch, length: (batch * length, 6, 2, 64),
        always_float32=(4, 5),
    ),
    Op(
        ops.causal_attention,
        _attention,
        {
            "odd": ([5, 0, 1, 37], 3, 1, 22, 9),
            "width 32": ([64, 65], 2, 2, 32, 70),
            "width 64": ([150, 3], 6, 2, 64),
            "width 128": ([99], 2, 1, 128),
            "one": ([1], 2, 1, 32),
            "only filler": ([0, 0], 2, 1, 32, 3),
            "empty": ([0], 2, 1, 32),
        },
        lambda batch, length: ([length] * batch, 6, 2, 64),
    ),
    Op(
        ops.swiglu,
        _swiglu,
        {"odd": ((3, 61, 101),), "one": ((1,),), "empty": ((0, 8),)},
        lambda batch, length: ((batch * length, 1024),),
    ),
    Op(
        ops.project,
        _project,
        {
            "odd": ((3, 7, 37), (65, 5, 19)),
            "deep": ((601, 531), (401,)),
            "one": ((1, 1), (1,)),
            "empty": ((0, 8), (4,)),
        },
        lambda batch, length: ((batch * length, 384), (1024, 1024)),
    ),
    Op(
        ops.patch_mse,
        _patch_mse,
        {
            "odd": ((3, 41, 22),),
            "full": ((9, 128), False),
            "many": ((700, 32),),
            "one": ((1, 1), False),
            "empty": ((2, 0, 32),),
        },
        lambda batch, length: ((batch, length, 32), False),
    ),
    Op(
        ops.norms,
        _norms,
        {"odd": (_ODD_TENSORS,), "one": ([(1,)],), "empty": ([(0,)],)},
        lambda batch, length: (_SMALL_LAYER * 16,),
    ),
    Op(
        ops.adamw,
        _adamw,
        {
            "odd": (_ODD_TENSORS, 70.0),
            "unclipped": (_ODD_TENSORS, math.inf),
            "held back": (_ODD_TENSORS, 1.0, False),
            "one": ([(1,)],),
            "empty": ([(0,)],),
        },
        lambda batch, length: (_SMALL_LAYER * 16,),
        always_float32=(4,),
    ),
]
