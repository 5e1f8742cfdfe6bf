"""A few digital modulations, with a carrier offset and noise."""

import math

import torch
from torch import Tensor

SAMPLES_PER_SYMBOL = (8, 16, 32)
ROLL_OFF = 0.35
MAX_CARRIER_OFFSET = 0.02  # cycles a sample
SNR_DB = (10, 30)
SPAN = 8  # symbols that are generated and dropped at each end, where the pulse wraps around


def _psk(order: int) -> Tensor:
    return torch.exp(2j * math.pi * torch.arange(order) / order)


_LEVELS = torch.tensor([-3.0, -1.0, 1.0, 3.0])

# The symbols of each modulation. Those of an FSK are its frequencies, in half cycles a symbol.
MODULATIONS = {
    "OOK": torch.tensor([0j, 1]),
    "BPSK": _psk(2),
    "QPSK": _psk(4),
    "8PSK": _psk(8),
    "16QAM": (_LEVELS[:, None] + 1j * _LEVELS).flatten(),
    "2FSK": torch.tensor([-1 + 0j, 1]),
    "4FSK": _LEVELS + 0j,
}
_SYMBOLS = torch.stack([symbols.repeat(16 // len(symbols)) for symbols in MODULATIONS.values()])
_IS_FSK = torch.tensor([name.endswith("FSK") for name in MODULATIONS])


def _padded(samples: int) -> int:
    longest = max(SAMPLES_PER_SYMBOL)
    return (math.ceil(samples / longest) + 2 * SPAN) * longest


def draws_needed(samples: int) -> int:
    return 6 + _padded(samples) // min(SAMPLES_PER_SYMBOL) + 2 * samples


def generate(draws: Tensor, samples: int) -> Tensor:
    """(B, samples) complex64, of unit signal power. Row j depends only on row j of `draws`, uniform in [0, 1)."""
    length = _padded(samples)
    settings, data, noise = draws.split([6, length // min(SAMPLES_PER_SYMBOL), 2 * samples], dim=1)
    kind, rate, timing, offset, phase, snr = settings.T[..., None]  # each (B, 1)
    kind = (kind * len(MODULATIONS)).long()
    per_symbol = torch.tensor(SAMPLES_PER_SYMBOL)[(rate * len(SAMPLES_PER_SYMBOL)).long()]

    time = torch.arange(length) + (timing * per_symbol).long()
    held = _SYMBOLS[kind, (data * 16).long()].gather(1, (time // per_symbol) % data.shape[1])
    pulses = torch.where(time % per_symbol == 0, held, 0)
    shaped = torch.fft.ifft(torch.fft.fft(pulses) * _root_raised_cosine(torch.fft.fftfreq(length) * per_symbol))
    swept = _phasor((held.real / (2 * per_symbol)).cumsum(1))
    signal = torch.where(_IS_FSK[kind], swept, shaped)[:, SPAN * max(SAMPLES_PER_SYMBOL) :][:, :samples]

    power = torch.view_as_real(signal).square().sum(2).mean(1, keepdim=True).clamp_min(1e-12)
    carrier = _phasor((2 * offset - 1) * MAX_CARRIER_OFFSET * torch.arange(samples) + phase)
    noise_power = 10 ** (-(SNR_DB[0] + snr * (SNR_DB[1] - SNR_DB[0])) / 10)
    radius, angle = noise.chunk(2, dim=1)  # Box and Muller
    return signal * power.rsqrt() * carrier + (-noise_power * torch.log1p(-radius)).sqrt() * _phasor(angle)


def _phasor(cycles: Tensor) -> Tensor:
    return torch.complex((2 * math.pi * cycles).cos(), (2 * math.pi * cycles).sin())


def _root_raised_cosine(frequency: Tensor) -> Tensor:
    """The pulse's spectrum, at frequencies in cycles a symbol."""
    return (math.pi / 2 * ((frequency.abs() - (1 - ROLL_OFF) / 2) / ROLL_OFF).clamp(0, 1)).cos()
