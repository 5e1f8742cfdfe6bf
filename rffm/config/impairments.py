"""What a channel and a receiver do to a signal. docs/signals.md gives the formulas."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

MAX_CLOCK_OFFSET_PPM = 10_000


def _pair(value: Any) -> Any:
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or any(isinstance(end, bool) for end in pair):
        raise ValueError("must be a number, a range [low, high], or null for off")
    return pair


def _within(least: float, most: float) -> AfterValidator:
    def check(ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] > ends[1]:
            raise ValueError(f"must have its low end first: [{ends[1]:g}, {ends[0]:g}]")
        if ends and (ends[0] < least or ends[1] > most):
            raise ValueError(f"must lie between {least:g} and {most:g}")
        return ends

    return AfterValidator(check)


Range = Annotated[tuple[float, float], BeforeValidator(_pair)] | None


class Impairments(BaseModel):
    """Each example draws each value uniformly from its range. One number is a fixed value, and None is off."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    phase_deg: Annotated[Range, _within(-360, 360)] = None
    """The carrier's phase at the first sample, in degrees."""
    carrier_offset: Annotated[Range, _within(-0.5, 0.5)] = None
    """The carrier's frequency, in cycles a sample."""
    clock_offset_ppm: Annotated[Range, _within(-MAX_CLOCK_OFFSET_PPM, MAX_CLOCK_OFFSET_PPM)] = None
    """How much faster the sender's clock runs than the receiver's, in parts a million."""
    multipath_delay: Annotated[Range, _within(0, 4096)] = None
    """Fading: the last echo's delay, in samples. Without it, fading is flat."""
    rician_k_db: Annotated[Range, _within(-100, 100)] = None
    """Fading: the direct path's power over the echoes', in dB. Without it, Rayleigh."""
    doppler: Annotated[Range, _within(0, 0.5)] = None
    """Fading: the echoes' largest frequency shift, in cycles a sample. Without it, static."""
    phase_noise_deg: Annotated[Range, _within(0, 180)] = None
    """The RMS step of the phase's random walk from one sample to the next, in degrees."""
    iq_gain_db: Annotated[Range, _within(-20, 20)] = None
    """I/Q imbalance: the gain of I over that of Q, in dB."""
    iq_phase_deg: Annotated[Range, _within(-45, 45)] = None
    """I/Q imbalance: how far the Q axis leans towards I, in degrees."""
    snr_db: Annotated[Range, _within(-100, 200)] = None
    """The example's mean power over that of added white noise in the whole band, in dB."""
    adc_headroom_db: Annotated[Range, _within(-60, 40)] = None
    """An 8-bit ADC: its full scale over the example's peak, in dB. Below 0 it clips."""

    def __bool__(self) -> bool:
        return any(ends is not None for _, ends in self)


CHANNEL = Impairments(
    phase_deg=(-180, 180),
    carrier_offset=(-0.02, 0.02),
    clock_offset_ppm=(-50, 50),
    multipath_delay=(0, 4),
    rician_k_db=(6, 20),
    doppler=(0, 1e-4),
    phase_noise_deg=(0, 0.3),
    iq_gain_db=(-0.5, 0.5),
    iq_phase_deg=(-3, 3),
    snr_db=(10, 30),
)
