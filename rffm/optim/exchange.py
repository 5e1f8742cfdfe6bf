"""Several ranks' passes, joined into the pass over their whole batch."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rffm.errors import RffmError
from rffm.optim.buffers import Buffers
from rffm.optim.program import Check, Pass

T = TypeVar("T")


class Peers(Protocol):
    def gather(self, value: T) -> list[T]:
        """Every rank's value. It does not wait for the device."""

    def add_up(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""


def join_passes(peers: Peers, buffers: Buffers, own: Pass | None, weights: list[Check]) -> tuple[Pass, list[Check]]:
    """Also joins the checks of the weights. A rank with no example has no pass."""
    # A rank that has failed says so here, before any other waits for it on the device.
    outlines = [x for x in peers.gather(own and (own.inputs.names, own.forward.names, own.reached)) if x]
    if not outlines:
        raise RffmError("no rank has an example")
    inputs, forward, reached = (list(dict.fromkeys(x for part in parts for x in part)) for parts in zip(*outlines))  # noqa: B905
    zero = torch.zeros((), dtype=torch.float64, device=buffers.layout.device)
    loss, terms, target_patches = (x.double() for x in own[:3]) if own else (zero, zero, zero)

    def failures(check: Check | None, names: list[str]) -> Tensor:
        found = dict(zip(check.names, (~check.finite).double(), strict=True)) if check else {}
        return torch.stack([found.get(name, zero) for name in names])

    parts = [
        torch.stack([loss * terms, terms, target_patches]),
        failures(own.inputs if own else None, inputs),
        failures(own.forward if own else None, forward),
        *((~check.finite).double() for check in weights),
    ]
    peers.add_up(tally := torch.cat(parts))
    (losses, all_terms, target_patches), *failed = tally.split([len(part) for part in parts])
    if own:
        buffers.gradients.mul_(terms / all_terms.clamp_min(1))  # means weigh by their terms
    else:
        buffers.gradients.zero_()
    peers.add_up(buffers.gradients)

    checks = Check("input", inputs, failed[0] == 0), Check("forward", forward, failed[1] == 0)
    total = Pass(losses / all_terms.clamp_min(1), all_terms, target_patches, *checks, tuple(sorted(reached)))
    return total, [check._replace(finite=count == 0) for check, count in zip(weights, failed[2:], strict=True)]
