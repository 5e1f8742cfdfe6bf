"""Flash attention over packed sequences.

The G query heads that share a key head are stacked as rows: row r of a sequence is head r % G of token r // G. A
program then loads K and V once for the whole group. A tile of scores is ROWS such rows by COLUMNS keys, and a head of
width D is padded to WIDTH. The backward pass is one kernel for dQ and one for dK and dV, so it needs no atomics.
Softmaxes are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.qkv_gradients import store_key_value_gradients, store_query_gradients
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import ATTENTION_TILE_SIZES, DEFAULT, Variant

LOG2_E = tl.constexpr(1.4426950408889634)
LOCATE_BLOCK = 256


@triton.jit(do_not_specialize=["sequences", "bits", "tokens", "slots"])
def _locate_tiles(
    offsets_ptr, map_ptr, sequences, bits, tokens, slots, G: tl.constexpr, SMALLEST: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Fill the tile map: (queries or keys, tile size, slot, 4). An attention program takes one slot.

    Sequence b owns the slots from offsets[b] * per_token // size + b on, and the padding after the last sequence counts
    as one more. So the grids depend on neither the lengths nor the longest of them.
    """
    slot, field = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    per_token, size = tl.where(tl.program_id(1) == 0, G, 1), SMALLEST << tl.program_id(2)
    sequence = tl.zeros_like(slot)
    for bit in range(bits):  # a binary search
        b = tl.minimum(sequence + (1 << (bits - 1 - bit)), sequences)
        sequence = tl.where(tl.load(offsets_ptr + b) * per_token // size + b <= slot, b, sequence)
    # Clamped, so that wrong offsets cannot reach outside the tensors.
    start = tl.minimum(tl.maximum(tl.load(offsets_ptr + sequence), 0), tokens)
    written = tl.minimum(tl.load(offsets_ptr + sequence + 1, sequence < sequences, other=tokens), tokens) - start
    length, tile = (
        tl.where(sequence < sequences, written, 0),
        tl.maximum(slot - sequence - start * per_token // size, 0),
    )
    entry = tl.where(field == 0, start, tl.where(field == 1, length, tl.where(field == 2, written, tile)))
    table = tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)
    tl.store(map_ptr + (table * slots + slot) * 4 + field, entry, slot < slots)


@triton.jit
def _my_tile(map_ptr, slot, SIZE: tl.constexpr):
    """Return the sequence's first token, its tokens to read (none, for padding) and to write, and the tile's start."""
    entry = map_ptr + slot * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3) * SIZE


@triton.jit
def _heads(start, rows, G: tl.constexpr, HKV: tl.constexpr):
    """Return each stacked row's place among all (token, head) pairs. Keys have G = 1."""
    return ((start + rows // G) * HKV + tl.program_id(1)) * G + rows % G


@triton.jit
def _load(ptr, heads, live, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(ptr + heads.to(tl.int64)[:, None] * D + columns, live[:, None] & (columns < D), other=0.0)


@triton.jit
def _store(ptr, heads, live, x, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(ptr + heads.to(tl.int64)[:, None] * D + columns, x, live[:, None] & (columns < D))


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _key_range(first_row, length, G: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the keys that a tile of rows sees: whole blocks that need no mask, then the rest."""
    end = tl.where(first_row < length * G, tl.minimum((first_row + ROWS - 1) // G + 1, length), 0)
    return tl.minimum(first_row // G + 1, end) // COLUMNS * COLUMNS, end


@triton.jit
def _attention_forward(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, map_ptr, scale,
    G: tl.constexpr, HKV: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    slot = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows first: they take longest
    start, length, written, first_row = _my_tile(map_ptr, slot, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    heads = _heads(start, rows, G, HKV)
    q = _load(q_ptr, heads, rows < length * G, D, WIDTH)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    diagonal, end = _key_range(first_row, length, G, ROWS, COLUMNS)
    for MASKED in tl.static_range(2):
        for first in range(diagonal if MASKED else 0, end if MASKED else diagonal, COLUMNS):
            keys = first + tl.arange(0, COLUMNS)
            kv_heads = _heads(start, keys, 1, HKV)
            scores = _dot(q, tl.trans(_load(k_ptr, kv_heads, keys < end, D, WIDTH))) * (scale * LOG2_E)
            if MASKED:
                scores = tl.where(keys[None, :] * G <= rows[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            out = _dot(weights, _load(v_ptr, kv_heads, keys < end, D, WIDTH), out * fade[:, None])
            peak, total = new_peak, total * fade + tl.sum(weights, axis=1)
    total = tl.where(end > 0, total, 1.0)
    _store(out_ptr, heads, rows < written * G, out / total[:, None], D, WIDTH)
    tl.store(lse_ptr + heads, tl.where(end > 0, peak + tl.log2(total), 0.0), rows < written * G)


@triton.jit
def _attention_backward_q(
    dout_ptr, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, deltas_ptr, dq_ptr, fused, map_ptr, scale,
    G: tl.constexpr, HKV: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    slot = tl.num_programs(0) - 1 - tl.program_id(0)
    start, length, written, first_row = _my_tile(map_ptr, slot, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    heads, live = _heads(start, rows, G, HKV), rows < length * G
    q, dout = _load(q_ptr, heads, live, D, WIDTH), _load(dout_ptr, heads, live, D, WIDTH)
    lse = tl.load(lse_ptr + heads, live, other=0.0)
    deltas = tl.sum(dout.to(tl.float32) * _load(out_ptr, heads, live, D, WIDTH).to(tl.float32), axis=1)
    tl.store(deltas_ptr + heads, deltas, live)
    dq = tl.zeros((ROWS, WIDTH), tl.float32)
    diagonal, end = _key_range(first_row, length, G, ROWS, COLUMNS)
    for MASKED in tl.static_range(2):
        for first in range(diagonal if MASKED else 0, end if MASKED else diagonal, COLUMNS):
            keys = first + tl.arange(0, COLUMNS)
            kv_heads = _heads(start, keys, 1, HKV)
            k, v = _load(k_ptr, kv_heads, keys < end, D, WIDTH), _load(v_ptr, kv_heads, keys < end, D, WIDTH)
            weights = tl.exp2(_dot(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None])
            if MASKED:
                weights = tl.where(keys[None, :] * G <= rows[:, None], weights, 0.0)
            dq = _dot(weights * (_dot(dout, tl.trans(v)) - deltas[:, None]), k, dq)
    if fused is None:
        _store(dq_ptr, heads, rows < written * G, dq * scale, D, WIDTH)
    else:
        store_query_gradients(dq_ptr, fused, heads, rows < written * G, dq * scale, G * HKV, HKV)


@triton.jit
def _attention_backward_kv(
    dout_ptr, q_ptr, k_ptr, v_ptr, lse_ptr, deltas_ptr, dk_ptr, dv_ptr, fused, map_ptr, scale,
    G: tl.constexpr, HKV: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    start, length, written, first_key = _my_tile(map_ptr, tl.program_id(0), COLUMNS)
    keys = first_key + tl.arange(0, COLUMNS)
    kv_heads = _heads(start, keys, 1, HKV)
    k, v = _load(k_ptr, kv_heads, keys < length, D, WIDTH), _load(v_ptr, kv_heads, keys < length, D, WIDTH)
    dk, dv = tl.zeros((COLUMNS, WIDTH), tl.float32), tl.zeros((COLUMNS, WIDTH), tl.float32)
    end = length * G
    past_diagonal = tl.minimum(first_key * G + tl.cdiv(COLUMNS * G, ROWS) * ROWS, end)
    for MASKED in tl.static_range(2):
        low = first_key * G if MASKED else past_diagonal
        for first in range(0, (past_diagonal if MASKED else end) - low, ROWS):  # from 0, or Triton 3.8 loads by 2 bytes
            rows = low + first + tl.arange(0, ROWS)
            heads, live = _heads(start, rows, G, HKV), rows < end
            q, dout = _load(q_ptr, heads, live, D, WIDTH), _load(dout_ptr, heads, live, D, WIDTH)
            lse = tl.load(lse_ptr + heads, live, other=0.0)
            # K Q^T directly: on Hopper, Triton 3.4 to 3.7.0 miscompile a transposed dot that feeds another.
            weights = tl.exp2(_dot(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :])
            if MASKED:
                weights = tl.where(keys[:, None] * G <= rows[None, :], weights, 0.0)
            dv = _dot(weights, dout, dv)
            deltas = tl.load(deltas_ptr + heads, live, other=0.0)
            dk = _dot(weights * (_dot(v, tl.trans(dout)) - deltas[None, :]), q, dk)
    if fused is None:
        _store(dk_ptr, kv_heads, keys < written, dk * scale, D, WIDTH)
        _store(dv_ptr, kv_heads, keys < written, dv, D, WIDTH)
    else:
        store_key_value_gradients(dk_ptr, dv_ptr, fused, kv_heads, keys < written, dk * scale, dv, v, G * HKV, HKV)


def locate_tiles(offsets: Tensor, tokens: int, group: int, tile_map: Tensor) -> None:
    sequences, slots = len(offsets) - 1, tile_map.shape[2]
    grid = (triton.cdiv(slots, LOCATE_BLOCK), *tile_map.shape[:2])
    sizes = sequences, sequences.bit_length(), tokens, slots, group, ATTENTION_TILE_SIZES[0], LOCATE_BLOCK
    _locate_tiles[grid](offsets, tile_map, *sizes)


class Launch:
    """One of the three kernels, with its tile config and its grid."""

    def __init__(self, name: str, q: Tensor, k: Tensor, tile_map: Tensor, variant: Variant) -> None:
        (tokens, query_heads, width), kv_heads = q.shape, k.shape[1]
        group, self.kernel, by_keys = query_heads // kv_heads, _KERNELS[name], name == "backward_kv"
        self.tile = tile_for(f"attention_{name}", variant, q.dtype, width)
        rows, size = (tokens, self.tile.columns) if by_keys else (tokens * group, self.tile.rows)
        spare_slots = tile_map.shape[2] - tokens * group // ATTENTION_TILE_SIZES[0]  # one for each sequence
        self.grid = rows // size + spare_slots, kv_heads
        self.programs = self.grid[0] * kv_heads
        slots = tile_map[int(by_keys), ATTENTION_TILE_SIZES.index(size), : self.grid[0]]
        self.sizes = slots, width**-0.5, group, kv_heads, width, max(16, triton.next_power_of_2(width))

    def __call__(self, *arguments: Any) -> None:
        self.kernel[self.grid](*arguments, *self.sizes, **self.tile.options)


_KERNELS = {"forward": _attention_forward, "backward_q": _attention_backward_q, "backward_kv": _attention_backward_kv}


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, tile_map: Tensor, *out: Tensor, variant: Variant = DEFAULT
) -> None:
    Launch("forward", q, k, tile_map, variant)(q, k, v, *out)


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    tile_map: Tensor,
    *gradients: Tensor,
    variant: Variant = DEFAULT,
) -> None:
    dq, dk, dv = gradients
    deltas = torch.empty_like(lse)  # each row's dout . out: the first kernel writes them for the second
    Launch("backward_q", q, k, tile_map, variant)(dout, q, k, v, out, lse, deltas, dq, None)
    Launch("backward_kv", q, k, tile_map, variant)(dout, q, k, v, lse, deltas, dk, dv, None)
