import torch
import torch.nn.functional as F
from torch import Tensor

from rffm_kernels.reference import sdpa
from rffm_kernels.torch_internals import assert_async


def causal_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    """Scatter to (B, L), where each sequence starts at 0, call causal SDPA, and gather."""
    sequences, size = offsets.shape[0] - 1, (offsets.shape[0] - 1) * max_length
    lengths = offsets.diff()
    valid = (offsets[0] == 0) & (offsets[-1] <= q.shape[0]) & ((lengths >= 0) & (lengths <= max_length)).all()
    assert_async(valid, "offsets must rise from 0 to at most the number of tokens, by at most max_length")
    token = torch.arange(q.shape[0], device=q.device)
    sequence = torch.searchsorted(offsets[1:].long(), token, right=True)
    place = (sequence * max_length + token - offsets[sequence]).clamp_max(size)  # all padding goes to one spare row

    def scatter(x: Tensor) -> Tensor:
        padded = x.new_zeros(size + 1, *x.shape[1:]).index_copy(0, place, x)
        return padded[:size].unflatten(0, (sequences, max_length)).transpose(1, 2)

    out = sdpa(scatter(q), scatter(k), scatter(v))
    return F.pad(out.transpose(1, 2).flatten(0, 1), (0, 0, 0, 0, 0, 1)).index_select(0, place).to(q.dtype)
