import torch
from torch import Tensor


def gru(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    states = [inputs.new_zeros(len(inputs), weight.shape[1])]
    for step in inputs.unbind(1):
        given, hidden = step.chunk(3, 1), torch.addmm(bias, states[-1], weight.T).chunk(3, 1)
        reset, update = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
        candidate = (given[2] + reset * hidden[2]).tanh()
        states.append(candidate + update * (states[-1] - candidate))
    return torch.stack(states[1:], 1)
