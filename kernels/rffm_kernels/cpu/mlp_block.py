import torch
from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.cpu import call, precision

CHUNK = 576  # tokens whose weight gradients are taken at once: whole blocks for two, three or six threads


def allocate_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """The gates and the ups."""
    return [empty(x, (2, x.shape[0], weights[1].shape[0]), torch.float32)]


def mlp_block_forward(x: Tensor, squares: Tensor | None, weights: list[Tensor], eps: float, out: list[Tensor]) -> None:
    call("mlp_block_forward", x, weights, *out, len(x), *weights[3].shape, eps, precision(x), writes=out)


def mlp_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], kept: list[Tensor], eps: float, out: list[Tensor]
) -> None:
    (tokens, width), inner = x.shape, len(weights[1])
    chunks = max(1, -(-tokens // max(CHUNK, 96 * torch.get_num_threads())))
    chunk = max(1, -(-tokens // chunks))
    work = empty(x, (chunk, width + 3 * inner), torch.float32)
    call(
        "mlp_block_backward",
        dy,
        x,
        weights,
        *kept,
        out,
        work,
        chunk,
        tokens,
        width,
        inner,
        eps,
        precision(x),
        writes=out,
    )
