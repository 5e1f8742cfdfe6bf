"""What `auto` means on this machine."""

import functools
from typing import NamedTuple

import torch

from rffm.config import Config
from rffm.config.schema import Machine
from rffm.errors import ConfigError
from rffm_kernels import BackendError, choose_backend
from rffm_kernels.backends import Sizes
from rffm_kernels.layouts import ROW


class Runtime(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of activations; weights are always float32
    compile: bool
    backend: str  # for float32 on this device
    reason: str  # for the back end
    config: Config

    @classmethod
    def of(cls, config: Config, device: torch.device | None = None) -> "Runtime":
        device = device or device_of(config)
        on_gpu = device.type == "cuda"
        try:
            choice = choose_backend(config.backend, device, head_width=sizes_of(config).head_width)
        except BackendError as error:
            raise ConfigError(f"backend: {error}") from error
        # The compiler needs Triton on a GPU. On a CPU it takes minutes, and gains little.
        worth_compiling = on_gpu and choose_backend("auto", device).backend == "triton" and not config.model.recompute
        compile = worth_compiling if config.compile == "auto" else config.compile
        return cls(device, dtype_of(config.precision, device), compile, *choice, config)

    @property
    def fuses(self) -> bool:
        """Whether each half of a Qwen3 layer runs as fused Triton kernels."""
        if self.backend != "triton":
            return False
        from rffm_kernels.triton import fuses

        return fuses(self.dtype, sizes_of(self.config).head_width)

    def describe(self) -> dict[str, str]:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        precision = "bf16" if self.dtype == torch.bfloat16 else "float32"
        return {
            "device": f"{self.device}{name}, {precision}, {'compiled' if self.compile else 'not compiled'}",
            "backend": self.backend if self.backend == "reference" else f"{self.backend} ({self.reason})",
        }

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def sizes_of(config: Config) -> Sizes:
    """The Qwen3 model's sizes, with those that the settings leave open filled in."""
    model = config.model
    return Sizes(
        width=model.width,
        query_heads=model.query_heads,
        kv_heads=model.kv_heads or model.query_heads,
        head_width=model.head_width or model.width // model.query_heads,
        feed_forward=model.feed_forward or 3 * model.width,
        patch_elements=2 * model.patch_size,
        row=ROW,
    )


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    bf16 = precision == "bf16" or (precision == "auto" and has_bf16)
    return torch.bfloat16 if bf16 else torch.float32


def device_of(config: Machine) -> torch.device:
    name = "cpu" if (config.device, config.backend) == ("auto", "cpu") else config.device
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= gpus:
        raise ConfigError(f"device: {name} was asked for, and torch sees {gpus} GPUs")
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    check_gpu(device)
    return device


@functools.cache
def check_gpu(device: torch.device) -> None:
    """Raise unless a kernel launches on the GPU: torch also lists cards that it was not built for, or that are busy."""
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        card = torch.cuda.get_device_properties(device)
        cause, advice = str(error).partition("\n")[0], "Choose another device"
        if "no kernel image" in cause:
            cause = f"torch {torch.__version__} was built for {', '.join(torch.cuda.get_arch_list())}"
            advice = "Install a build of torch for this card (https://pytorch.org/get-started/locally/)"
        problem = f"{device} ({card.name}, sm_{card.major}{card.minor}) cannot be used: {cause}"
        raise ConfigError(f"device: {problem}. {advice}, or set device to cpu") from error
