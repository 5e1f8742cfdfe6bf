"""A pretrained model as a map from windows to embeddings."""

from torch import Tensor, nn

from rffm.apply.preparation import DC_BLOCKS, patches_of
from rffm.batch import PREFIX_LENGTH
from rffm.errors import ConfigError
from rffm.models import CausalPatchModel
from rffm.models.base import pooled
from rffm.models.qwen3 import EPS, Qwen3CausalIQ
from rffm.nn.model import Model
from rffm_kernels.ops.inference import embed, is_cpp_inference
from rffm_kernels.torch_internals import is_stock, member


class Patches(nn.Module):
    """(B, 1, 2, T) examples to the (B, N, 2P) patches that a model takes."""

    def forward(self, x: Tensor, model: CausalPatchModel) -> Tensor:
        patches = patches_of(x, model.patch_size, model.remove_carrier, model.remove_dc, model.backend)
        return patches.to(next(model.parameters()).dtype)


class Embedder(Model):
    """(B, 1, 2, T) to (B, 2D): the mean and the standard deviation of the hidden states over a window's patches.

    It gives the model no metadata, so an embedding depends on the samples alone.
    """

    precision = "auto"

    def __init__(self, model: CausalPatchModel, input_samples: int) -> None:
        super().__init__(input_samples, 2 * model.width)
        if model.max_positions and input_samples > (most := (model.max_positions - PREFIX_LENGTH) * model.patch_size):
            raise ConfigError(f"this model takes windows of at most {most:,} samples, not {input_samples:,}")
        self.model, self.patches = model, Patches()

    def forward(self, x: Tensor) -> Tensor:
        x, model = self._expect_examples(x), member(self, "model")
        if (
            isinstance(model, Qwen3CausalIQ)
            and is_cpp_inference(x, model.backend)
            and (weights := model.stock_weights())
        ):
            settings = model.patch_size, model.remove_carrier, DC_BLOCKS * model.remove_dc, EPS
            if is_stock(member(self, "patches"), Patches) and (embeddings := embed(x, weights, *settings)) is not None:
                return embeddings
        patches = self.patches(x, model=model)
        return pooled(model.patch_states(patches).to(patches.dtype))
