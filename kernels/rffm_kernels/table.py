"""One table of the ops. It drives the equivalence tests, autotuning, `rffm doctor` and the microbenchmarks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import rffm_kernels as ops
from rffm_kernels.variants import SQUARES_WIDTH, Sizes


class Draw:
    """Seeded random arguments. Activations have the dtype under test; weights are float32, as master weights are."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator(device).manual_seed(0)

    def constant(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype or self.dtype)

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


def _attention(draw: Draw, lengths: list[int], query_heads: int, kv_heads: int, width: int, padding: int = 0) -> tuple:
    q, k, v = (draw.activation(sum(lengths) + padding, heads, width) for heads in (query_heads, kv_heads, kv_heads))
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


def _rows(draw: Draw, rows: int, width: int) -> tuple:
    return (draw.constant(rows, width),)


def _adamw(draw: Draw, rows: int, width: int, max_norm: float = 1.0, proceed: bool = True, frozen: int = 3) -> tuple:
    parameters, gradients, means, roots = (draw.constant(rows, width) for _ in range(4))
    steps, owners = draw.tensor([0.0, 3.0, 700.0, 5.0]), torch.arange(rows, device=draw.device) * 4 // max(rows, 4)
    settings = draw.tensor([[i != frozen, 0.3 / (1 + i), 0.9, 0.99, 1e-2, 0.5] for i in range(4)], torch.float64)
    scalars = draw.tensor(max_norm), draw.tensor(proceed)
    return parameters, gradients, means, roots.square() + 0.1, steps, owners, settings, *scalars


def _stream(draw: Draw, tokens: int, width: int) -> ops.Stream:
    """Rows of many sizes, so that a missing scale shows, and their squares as a fused block would leave them."""
    x = draw.constant(tokens, width) * (draw.constant(tokens, 1) / 4 - 0.7).exp()
    squares = torch.stack([part.float().square().sum(1) for part in x.split(SQUARES_WIDTH, dim=1)], dim=1)
    return ops.Stream(x.requires_grad_(), squares=squares)


def _attention_block(
    draw: Draw, lengths: list[int], width: int, query_heads: int, kv_heads: int, head_width: int, padding: int = 0
) -> tuple:
    tokens, offsets = sum(lengths) + padding, draw.tensor([0, *accumulate(lengths)], torch.int32)
    rope = ops.rope_tables(torch.arange(tokens, device=draw.device) * 37 % 4099, head_width)
    projections = [draw.weight(heads * head_width, width) for heads in (query_heads, kv_heads, kv_heads)]
    rest = draw.weight(head_width), draw.weight(head_width), draw.weight(width, query_heads * head_width)
    return _stream(draw, tokens, width), offsets, max([1, *lengths]), rope, draw.weight(width), *projections, *rest


def _mlp_block(draw: Draw, tokens: int, width: int, inner: int) -> tuple:
    weights = draw.weight(width), draw.weight(inner, width), draw.weight(inner, width), draw.weight(width, inner)
    return _stream(draw, tokens, width), *weights


def _convolve(draw: Draw, shape: Sequence[int], outputs: int, height: int, taps: int, bias: bool = True) -> tuple:
    weight = draw.weight(outputs, shape[-1], height, taps)
    return draw.activation(*shape), weight, draw.weight(outputs) if bias else None


def _relu_norm(draw: Draw, shape: Sequence[int], of_batch: bool = True) -> tuple:
    moments = (None, None) if of_batch else (draw.constant(shape[-1]), draw.constant(shape[-1]).exp())
    return draw.activation(*shape), draw.weight(shape[-1]), draw.weight(shape[-1]), *moments


def _gru(draw: Draw, examples: int, length: int, width: int) -> tuple:
    return draw.activation(examples, length, 3 * width), draw.weight(3 * width, width), draw.weight(3 * width)


def _value_and_squares(stream: ops.Stream) -> tuple[Tensor, Tensor]:
    value = stream.value()
    return value, (value.detach().double().square() if stream.squares is None else stream.squares).sum(1)


def _windows(draw: Draw, windows: int, count: int, width: int) -> tuple:
    """Noisy tones with a DC offset, from 0 Hz up. The second is empty, and the third is cut short by NaN."""
    rows, size = torch.arange(windows, device=draw.device), count * width // 2
    time = torch.arange(size, device=draw.device).expand(windows, -1)
    lengths, angle = (size - 3 * (rows == 2)) * (rows != 1), 0.7 * rows[:, None] * time
    samples = torch.stack([angle.cos() + 0.5, angle.sin() - 0.3], -1) + draw.constant(*angle.shape, 2) / 3
    samples = samples.where((time < lengths[:, None])[..., None], math.nan)
    return samples.to(draw.dtype).view(windows, count, width), lengths


def _prepare(draw: Draw, windows: int, count: int, width: int, remove: bool = True) -> tuple:
    patches, lengths = _windows(draw, windows, count, width)
    return patches, lengths, remove, remove, torch.zeros_like(patches, dtype=torch.bool)


def _windows_case(sizes: Sizes, lengths: list[int], _: int) -> tuple:
    """A patch for each token, or fewer where they are long, as a classifier's whole windows are."""
    width = sizes.patch_elements
    count = max(2, min(lengths[0], 2**13 // width))
    return max(3, sum(lengths) * min(width, 128) // (count * width)), count, width


def _attention_flops(offsets: Tensor, query_elements: int) -> int:
    """Two GEMMs over the causal half of each sequence."""
    return 2 * query_elements * sum(length * (length + 1) for length in offsets.diff().tolist())


def _gemm_flops(tokens: int, weights: Sequence[Tensor]) -> int:
    return 2 * tokens * sum(weight.numel() for weight in weights if weight.dim() > 1)


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    arguments: Callable[..., tuple]  # from a Draw and a case
    cases: dict[str, tuple]  # small and awkward, for tests
    case: Callable[[Sizes, list[int], int], tuple]  # for a model's sizes, its sequences' lengths and its padding tokens
    always_float32: tuple[int, ...] = ()  # arguments that keep their dtype even beside float64
    slack: int = 1  # times the tolerance, for an op that rounds many times in a row
    observe: Callable[[Any], Any] = lambda output: output  # brings it to a form that all back ends share
    cpp_only: bool = False  # its one kernel is C++ in float32, and everywhere else it calls torch
    flops: Callable[..., int] | None = None  # of a forward call, from its arguments; None where memory bounds the op

    @property
    def name(self) -> str:
        return self.function.__name__


_OPS = [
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
        lambda s, lengths, _: ((sum(lengths), s.width),),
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
        lambda s, lengths, _: (sum(lengths), s.query_heads, s.kv_heads, s.head_width),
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
            "only padding": ([0, 0], 2, 1, 32, 3),
            "empty": ([0], 2, 1, 32),
        },
        lambda s, lengths, padding: (lengths, s.query_heads, s.kv_heads, s.head_width, padding),
        flops=lambda q, k, v, offsets, _: _attention_flops(offsets, q[0].numel()),
    ),
    Op(
        ops.swiglu,
        _swiglu,
        {"odd": ((3, 61, 101),), "one": ((1,),), "empty": ((0, 8),)},
        lambda s, lengths, _: ((sum(lengths), s.feed_forward or 1024),),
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
        lambda s, lengths, _: ((sum(lengths), s.width), (s.feed_forward, s.feed_forward)),
        cpp_only=True,
        flops=lambda x, weights: _gemm_flops(x[..., 0].numel(), weights),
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
        lambda s, lengths, padding: ((sum(lengths), s.patch_elements), padding > 0),
    ),
    Op(
        ops.squared_norms,
        _rows,
        {"odd": (19, 1031), "one": (1, 1), "empty": (0, 8)},
        lambda s, lengths, _: (sum(lengths), s.row),
    ),
    Op(
        ops.adamw,
        _adamw,
        {
            "odd": (19, 1031, 70.0),
            "unclipped": (4, 1024, math.inf),
            "held back": (4, 64, 1.0, False),
            "one": (1, 1),
            "empty": (0, 8),
        },
        lambda s, lengths, padding: (sum(lengths), s.row, 1.0, True, 3 if padding else -1),
        always_float32=(4, 7),
    ),
    Op(
        ops.attention_block,
        _attention_block,
        {
            "odd": ([5, 0, 1, 37], 77, 3, 1, 32, 9),
            "width 64": ([135, 3], 160, 6, 2, 64, 2),
            "width 128": ([35], 64, 2, 2, 128),
            "one": ([1], 8, 2, 1, 32),
            "empty": ([0], 8, 2, 1, 32),
        },
        lambda s, lengths, padding: (lengths, s.width, s.query_heads, s.kv_heads, s.head_width, padding),
        always_float32=(3,),
        slack=3,
        observe=_value_and_squares,
        flops=lambda x, offsets, _, rope, *w: _gemm_flops(len(x.residual), w) + _attention_flops(offsets, len(w[1])),
    ),
    Op(
        ops.mlp_block,
        _mlp_block,
        {"odd": (131, 77, 139), "model": (9, 256, 384), "one": (1, 8, 8), "empty": (0, 8, 8)},
        lambda s, lengths, _: (sum(lengths), s.width, s.feed_forward),
        slack=3,
        observe=_value_and_squares,
        flops=lambda x, *weights: _gemm_flops(len(x.residual), weights),
    ),
    Op(
        ops.convolve,
        _convolve,
        {
            "odd": ((3, 2, 37, 21), 19, 1, 7),
            "both rows": ((2, 2, 50, 256), 80, 2, 7),
            "many blocks": ((9, 2, 131, 50), 50, 1, 7),
            "one channel": ((3, 2, 41, 1), 70, 1, 7, False),
            "one tap": ((3, 2, 61, 50), 33, 2, 1),
            "five taps": ((2, 3, 9, 6), 5, 3, 5),
            "one": ((5, 2, 1, 8), 3, 2, 7),
            "empty": ((0, 2, 5, 8), 3, 1, 7),
        },
        lambda s, lengths, _: ((len(lengths), 2, max(lengths), 256), 80, 2, 7),  # CNN's second layer
        slack=3,
        cpp_only=True,
        flops=lambda x, weight, _: _gemm_flops(x[..., 0].numel() // weight.shape[2], [weight]),  # of a direct one
    ),
    Op(
        ops.relu_norm,
        _relu_norm,
        {"odd": ((3, 47, 50),), "given": ((70, 37), False), "one": ((1, 1), False), "empty": ((0, 8), False)},
        lambda s, lengths, _: ((sum(lengths), 2, 256),),
        cpp_only=True,
    ),
    Op(
        ops.gru,
        _gru,
        {"odd": (29, 7, 11), "wide": (3, 4, 37), "long": (2, 200, 16), "one": (1, 1, 1), "empty": (0, 3, 2)},
        lambda s, lengths, _: (len(lengths), max(lengths), 11),
        cpp_only=True,
        flops=lambda inputs, weight, _: _gemm_flops(inputs[..., 0].numel(), [weight]),
    ),
    Op(
        ops.prepare_patches,
        _prepare,
        {
            "odd": (3, 66, 22),
            "long patches": (3, 2, 2200),
            "gain only": (3, 3, 32, False),
            "one": (1, 1, 2),
            "empty": (0, 2, 4),
        },
        _windows_case,
    ),
    Op(ops.dc_offset, _windows, {"odd": (3, 8, 250), "one": (1, 1, 2), "empty": (0, 2, 4)}, _windows_case),
]
OPS = {op.name: op for op in _OPS}
