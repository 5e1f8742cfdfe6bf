"""What all classifiers share: sizes, freezing, saving, and the batched inference that every command runs on."""

import io
import os
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rffm.checkpoint import is_stored
from rffm.errors import InputError, NonFiniteError, RffmError, WeightsError, WeightsNotFoundError, check_count
from rffm.files import atomically
from rffm.runtime import dtype_of
from rffm.transfers import Download, upload
from rffm_kernels.torch_internals import BatchNorm, any_training

File = str | os.PathLike[str] | BinaryIO
T = TypeVar("T")

CPU_SAMPLES, GPU_SAMPLES = 1 << 17, 1 << 21  # in a batch
GPU_BYTES_PER_SAMPLE = 1 << 14  # of a card's memory: twice what CNN's activations take in float32


class Model(nn.Module):
    """A classifier of `input_samples` complex samples into `n_classes`.

    A subclass makes its layers and defines `forward`. For transfer learning it defines `_freeze`, which turns off the
    gradients of the layers to keep.
    """

    precision = "float32"  # of `outputs`, `predict` and evaluation: float32, bf16, or auto (bf16 on a GPU that has it)
    backend = "auto"  # of the layers of CNN and CLDNN: auto, cpu, triton or reference
    learning_rate = 2e-3  # the peak that `train-classifier` takes by default

    def __init__(self, input_samples: int, n_classes: int) -> None:
        super().__init__()
        check_count("input_samples", input_samples)
        check_count("n_classes", n_classes)
        self._input_samples, self._n_classes = int(input_samples), int(n_classes)
        self._frozen = False
        self._saved: bytes | None = None

    @property
    def input_samples(self) -> int:
        return self._input_samples

    @property
    def n_classes(self) -> int:
        return self._n_classes

    @property
    def n_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def n_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    @property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return next(self.parameters(), torch.empty(0)).device

    @property
    def is_frozen(self) -> bool:
        return self._frozen

    def freeze(self) -> None:
        """Keep the feature layers as they are, BatchNorm's running statistics included, while the others learn."""
        self._frozen = True
        self._freeze()
        for norm in self._frozen_norms():
            norm.eval()

    def unfreeze(self) -> None:
        """Let every layer learn."""
        for norm in self._frozen_norms():
            norm.train(self.training)
        self._frozen = False
        self._unfreeze()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms():
            norm.eval()
        return self

    def outputs(self, x: Tensor | np.ndarray) -> Tensor:
        """Return logits on the CPU, without gradients, for a batch of any size, dtype and device. It sets eval mode.

        The examples are real (N, 1, 2, T), or complex (N, T).
        """
        x = torch.as_tensor(_split_iq(x, self.input_samples))
        parts = x.split(examples_at_once(self)) if x.dim() > 1 and x.shape[0] > 1 else [x]
        return torch.cat([outputs for _, outputs in infer(self, enumerate(parts))])

    def predict(self, x: Tensor | np.ndarray) -> Tensor:
        """Return the index of each example's largest output."""
        if (undefined := (logits := self.outputs(x)).isnan()).any():  # argmax would pick the NaN
            raise NonFiniteError("forward", f"the outputs for example {int(undefined.nonzero()[0, 0])}")
        return logits.argmax(1)

    def save(self, path: File | None = None) -> None:
        """Write the state_dict to `path`. With no path, keep a copy in memory for `load()`."""
        if path is not None:
            return save_weights(self, path)
        save_weights(self, buffer := io.BytesIO())
        self._saved = buffer.getvalue()

    def load(self, path: File | None = None, map_location: Any = "cpu") -> None:
        """Take the weights at `path`, or those of the last `save()`. The model stays on its device."""
        if path is not None:
            return load_weights(self, path, map_location)
        if self._saved is None:
            raise WeightsError("load() without a path restores the last save() without one, and there has been none")
        load_weights(self, io.BytesIO(self._saved), "cpu")

    def __str__(self) -> str:
        trainable, total = self.n_trainable_parameters, self.n_parameters
        return f"{self!r}\nParameters: {trainable:,} trainable, {total - trainable:,} fixed, {total:,} in total"

    def _freeze(self) -> None:
        """Turn off the gradients of the layers to keep. By default there are none."""

    def _unfreeze(self) -> None:
        self.requires_grad_(True)

    def _frozen_norms(self) -> list[nn.Module]:
        norms = [m for m in self.modules() if isinstance(m, BatchNorm)] if self._frozen else []
        return [norm for norm in norms if norm.affine and not norm.weight.requires_grad]

    def _expect_examples(self, x: Tensor | np.ndarray) -> Tensor:
        """Return the examples as (batch, 1, 2, samples). Complex ones take the model's dtype and device."""
        name, samples = type(self).__name__, self.input_samples
        if (real := _split_iq(x, samples)) is not x:
            x = real.to(next(self.parameters(), real))
        if not isinstance(x, Tensor) or x.is_complex():
            kind = type(x).__name__ + (f" of {x.dtype}, shape {tuple(x.shape)}" if hasattr(x, "shape") else "")
            raise InputError(
                f"{name} takes a real tensor, with I and Q as two rows, or complex (batch, {samples}), not {kind}"
            )
        if not torch.jit.is_tracing() and x.shape[1:] != (1, 2, samples):
            raise InputError(f"this {name} takes shape (batch, 1, 2, {samples}), not {tuple(x.shape)}")
        return x


def examples_at_once(model: Model) -> int:
    """Return the batch size that keeps the model's device busy."""
    samples = CPU_SAMPLES
    if (device := model.device).type == "cuda":
        samples = min(GPU_SAMPLES, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_SAMPLE)
    return max(1, samples // model.input_samples)


def infer(model: Model, batches: Iterable[tuple[T, Tensor]]) -> Iterator[tuple[T, Tensor]]:
    """Yield each batch's tag and its outputs on the CPU, computed in eval mode at `model.precision`.

    On a GPU the next batch is read and queued before this one's outputs are waited for.
    """
    if any_training(model):  # setting it again would slow a single example
        model.eval()
    weight = next(model.parameters(), torch.empty(0))
    bf16 = dtype_of(model.precision, weight.device) == torch.bfloat16
    queued: deque[tuple[T, Download]] = deque()
    for tag, x in batches:
        with torch.no_grad(), torch.autocast(weight.device.type, torch.bfloat16) if bf16 else nullcontext():
            outputs = model(upload(x, weight.device).to(x.dtype if x.is_complex() else weight.dtype))
        queued.append((tag, Download(outputs.float() if bf16 else outputs)))
        if len(queued) > weight.is_cuda:
            tag, download = queued.popleft()
            yield tag, download.result()
    yield from ((tag, download.result()) for tag, download in queued)


def _split_iq(x: Any, samples: int) -> Any:
    """Return a complex tensor or array (N, samples) as a real tensor (N, 1, 2, samples), and all else as it is."""
    if isinstance(x, np.ndarray) and np.iscomplexobj(x) and x.shape[1:] == (samples,):
        return torch.from_numpy(np.stack([x.real, x.imag], 1)[:, None])
    if isinstance(x, Tensor) and x.is_complex() and x.shape[1:] == (samples,):
        return torch.stack([x.real, x.imag], 1)[:, None]
    return x


def save_weights(module: nn.Module, file: File) -> None:
    """Write rfml's file: a bare state_dict by `torch.save`. A path keeps what it held until the new file is on disk."""
    if not isinstance(file, str | os.PathLike):
        return torch.save(module.state_dict(), file)
    path = Path(os.path.realpath(file))
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise WeightsError(f"{file} could not be written: it is not a regular file")
    if is_stored(path):
        raise WeightsError(f"{file} holds a classifier or a checkpoint, which bare weights must not replace")
    try:
        with atomically(path) as partial, partial.open("wb") as stream:
            torch.save(module.state_dict(), stream)
            mode = (path if path.exists() else partial).stat().st_mode
    except RffmError as error:
        raise WeightsError(error) from error
    except RuntimeError as error:  # torch's, for a full disk
        raise WeightsError(f"{file} could not be written: {error}") from error
    path.chmod(mode)  # the old file's, or else the umask's


def load_weights(module: nn.Module, file: File, map_location: Any) -> None:
    """Load all of the weights or none. Nothing in the file is executed."""
    name = file if isinstance(file, str | os.PathLike) else "the saved state"
    try:
        weights = torch.load(file, map_location, weights_only=True)
    except FileNotFoundError as error:
        raise WeightsNotFoundError(f"{name} does not exist") from error
    except pickle.UnpicklingError as error:  # torch's message advises running the file's code
        raise WeightsError(f"{name} holds something other than weights, so it was not loaded") from error
    except Exception as error:  # damaged bytes raise nearly any type
        raise WeightsError(f"{name} could not be read as weights: {str(error) or 'it ends early'}") from error
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise WeightsError(f"{name} holds a {type(weights).__name__} that is no state_dict")
    before = {key: x.clone() if torch.is_tensor(x) else x for key, x in module.state_dict().items()}
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:  # by now it has copied every entry that fits
        module.load_state_dict(before)
        raise WeightsError(f"{name} does not fit this model: {error}") from error
