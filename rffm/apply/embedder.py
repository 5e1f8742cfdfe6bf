"""A pretrained model as a map from windows to embeddings."""

import torch
from torch import Tensor

from rffm.apply.preparation import patches_of
from rffm.batch import PREFIX_LENGTH
from rffm.errors import ConfigError
from rffm.models import CausalPatchModel
from rffm.nn.model import Model


class Embedder(Model):
    """(B, 1, 2, T) to (B, 2D): the mean and the standard deviation of the hidden states over a window's patches.

    It gives the model no metadata, so an embedding depends on the samples alone.
    """

    precision = "auto"

    def __init__(self, model: CausalPatchModel, input_samples: int) -> None:
        super().__init__(input_samples, 2 * model.width)
        if model.max_positions and input_samples > (most := (model.max_positions - PREFIX_LENGTH) * model.patch_size):
            raise ConfigError(f"this model takes windows of at most {most:,} samples, not {input_samples:,}")
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        x = self._expect_examples(x)
        model = self.model
        patches = patches_of(x, model.patch_size, model.remove_carrier, model.remove_dc, model.backend)
        patches = patches.to(next(model.parameters()).dtype)
        tokens = model.tokens(patches.new_zeros(x.shape[0], PREFIX_LENGTH), patches)
        mask = (torch.arange(tokens.shape[1], device=x.device) >= PREFIX_LENGTH).expand(tokens.shape[:2])
        states = model.contextualize(tokens, mask, x.shape[0] * patches.shape[1])[:, PREFIX_LENGTH:].to(patches.dtype)
        mean = states.mean(1, keepdim=True)
        return torch.cat([mean[:, 0], ((states - mean).square().mean(1) + 1e-6).sqrt()], dim=1)
