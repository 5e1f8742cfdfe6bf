from torch import Tensor

from rffm_kernels.cpu import call


def swiglu_forward(gate: Tensor, up: Tensor, *out: Tensor) -> None:
    call("swiglu_forward", gate, up, *out, gate.numel(), writes=out)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, *out: Tensor) -> None:
    call("swiglu_backward", dout, gate, up, *out, gate.numel(), writes=out)
