"""Faults that users of such kernels have reported, where no other test would meet them."""

import ast

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import rffm_kernels as ops
from rffm_kernels.equivalence import tensors_in
from rffm_kernels.ops import attention as attention_ops
from rffm_kernels.table import OPS, Draw
from rffm_kernels.variants import ATTENTION_TILE_SIZES, DEFAULT, Sizes
from tests.support import GPU, ROOT, needs_triton


def test_only_loaded_tiles_are_transposed():
    """On Hopper, some Tritons give wrong gradients where a transposed dot feeds another."""
    transposed = []
    for path in (ROOT / "kernels/rffm_kernels/triton").glob("*.py"):
        for function in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)):
            values = {}  # each name's assigned expressions
            for node in (node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.AugAssign)):
                for name in ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target):
                    values.setdefault(getattr(name, "id", None), []).extend(getattr(node.value, "elts", [node.value]))
            for node in ast.walk(function):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "tl.trans":
                    transposed += values.get(getattr(node.args[0], "id", ""), node.args)
    assert len(transposed) >= 5
    assert all(ast.unparse(source).startswith(("_load(", "b.load(")) for source in transposed)


def test_rope_angles_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        cos, _ = ops.rope_tables(torch.tensor([4097]), 64)
    torch.testing.assert_close(
        cos[0].double(), (4097 / 1e4 ** (torch.arange(32).double() / 32)).cos(), atol=1e-3, rtol=0
    )


class Untouched(TorchDispatchMode):
    """Gives torch's ops on huge tensors outputs of the right shape, in memory that is never mapped."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rffm":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        if op.is_view or "empty" in op.__name__ or all(x.numel() < 1e6 for x in tensors_in([args, kwargs])):
            return op(*args, **kwargs or {})
        if op._schema.is_mutable:
            return (kwargs or {}).get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="cpu"), op(*args, **kwargs))


def last_tiles(offsets, tokens, group, variant):
    """The end of the tile map for one head and two sequences, the second of 8 tokens. The whole takes seconds."""
    tile_map = torch.empty(attention_ops._tile_map_shape(offsets, tokens, group), dtype=torch.int32)
    for i, size in enumerate(ATTENTION_TILE_SIZES):
        last = tokens // size
        entries = [[tokens - 8, 8, 8, 0], [tokens - 8, 8, 8, 1], [tokens, 0, 0, 0]]
        tile_map[:, i, last : last + 3] = torch.tensor(entries)
    return tile_map


@needs_triton
@pytest.mark.skipif(GPU, reason="it steers the interpreter")
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.cpp_only])
def test_offsets_past_two_to_the_31(name, accesses, monkeypatch):
    """Runs only the last programs of each launch, which must then stay at the far end of every huge tensor."""
    from triton.runtime import interpreter

    from rffm_kernels.triton import gemm, rows

    torch.use_deterministic_algorithms(False)  # or torch.empty would fill them
    monkeypatch.setattr(rows, "MAX_PARTIAL_SUMS", 2**30)
    monkeypatch.setattr(attention_ops, "_locate_tiles", last_tiles)
    monkeypatch.setattr(gemm, "weight_gradient", lambda *_: None)
    launch, builder = interpreter.GridExecutor.__call__, interpreter.interpreter_builder

    def far_end(self, *args, **kwargs):
        grid, self.grid = (*self.grid, 1, 1)[:3], (3,)
        reverse = self.fn.__name__ in ("_attention_forward", "_attention_backward_q")
        monkeypatch.setattr(builder, "set_grid_dim", lambda *_: setattr(builder, "grid_dim", grid))
        place = lambda x, *_: (x if reverse else max(0, grid[0] - 1 - x), 0, 0)  # noqa: E731
        monkeypatch.setattr(builder, "set_grid_idx", lambda *at: setattr(builder, "grid_idx", place(*at)))
        launch(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", far_end)
    tokens, op = 2**24 + 2**20, OPS[name]
    case = op.case(Sizes(128, 1, 1, 128, 128, 128, 128), [tokens - 8, 8], 0)
    with monkeypatch.context() as meta:
        meta.setattr(Draw, "constant", lambda _, *shape, dtype=None: torch.empty(shape, dtype=dtype or torch.bfloat16))
        with Untouched():
            arguments = op.arguments(Draw(torch.bfloat16, "cpu"), *case)
    with Untouched():
        outputs = [y for y in tensors_in(op.function(*arguments, backend=DEFAULT)) if y.requires_grad]
        if outputs:
            leaves = [x for x in tensors_in(arguments) if x.requires_grad]
            torch.autograd.grad(outputs, leaves, [torch.empty_like(y) for y in outputs])
    huge = [first / size for size, first in accesses if size > 2**31]
    assert huge
    assert min(huge) > 0.999
