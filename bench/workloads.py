"""Batches of random data to time."""

from typing import NamedTuple

import torch

import rffm


class Workload(NamedTuple):
    preset: str
    batch_size: int
    patches: int
    kind: str = "full"  # or "ragged", with half padding; "no-metadata"; or "forward", a full batch with no backward

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """From a form such as small:8x256 or mini:32x64:ragged."""
        preset, shape, *kind = text.split(":")
        if kind not in ([], ["ragged"], ["no-metadata"], ["forward"]):
            raise ValueError(f"unknown kind of workload: {text}")
        return cls(preset, *map(int, shape.split("x")), *kind)

    def batch(self, patch_size: int) -> rffm.PatchBatch:
        size, samples = self.batch_size, self.patches * patch_size
        fractions = (torch.arange(size) + 0.5) / size if self.kind == "ragged" else torch.ones(size)
        signal = torch.randn(size, samples, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
        metadata = [1e6, None, None] if self.kind == "no-metadata" else [1e6, 433e6, 2e5]
        return rffm.prepare_batch(signal, patch_size, (fractions * samples).long(), [metadata] * size)
