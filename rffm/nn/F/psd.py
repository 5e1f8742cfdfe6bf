import torch
from torch import Tensor

from rffm.errors import ArgumentError
from rffm.nn.F.signal import as_signal


def psd(x: Tensor) -> Tensor:
    """The squared magnitude of the DFT of I + jQ: (B, 1, 2, T) to (B, 1, T).

    There is no window, shift or scaling: bin 0 is DC, and the bins sum to T² times `energy(x)`.
    """
    x = as_signal(x)
    if x.shape[1] != 1:
        raise ArgumentError(f"psd takes one channel, and shape {tuple(x.shape)} has {x.shape[1]}")
    if len(x) == 0:  # which MKL's FFT refuses
        return x.sum(2)
    spectrum = torch.fft.fft(torch.complex(x[:, :, 0], x[:, :, 1]))
    return spectrum.real.square() + spectrum.imag.square()
