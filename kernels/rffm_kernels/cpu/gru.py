from torch import Tensor

from rffm_kernels.cpu import call


def gru_forward(inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor) -> None:
    call("gru_forward", inputs, weight, bias, states, *states.shape, writes=[states])


def gru_backward(dstates: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor, *outs: Tensor) -> None:
    call("gru_backward", dstates, inputs, weight, bias, states, *outs, *states.shape, writes=outs)
