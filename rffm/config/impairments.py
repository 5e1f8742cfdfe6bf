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

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    phase_deg: Annotated[Range, _within(-360, 360)] = None  # of the carrier, at the first sample
    carrier_offset: Annotated[Range, _within(-0.5, 0.5)] = None  # cycles per sample
    # How much faster the sender's clock runs than the receiver's.
    clock_offset_ppm: Annotated[Range, _within(-MAX_CLOCK_OFFSET_PPM, MAX_CLOCK_OFFSET_PPM)] = None
    # Any of the next three turns fading on. For each that is off, it is flat, Rayleigh or static.
    multipath_delay: Annotated[Range, _within(0, 4096)] = None  # of the last echo, in samples
    rician_k_db: Annotated[Range, _within(-100, 100)] = None  # the direct path's power over the echoes'
    doppler: Annotated[Range, _within(0, 0.5)] = None  # the echoes' largest frequency shift, in cycles per sample
    phase_noise_deg: Annotated[Range, _within(0, 180)] = None  # the RMS step of a random walk, from sample to sample
    iq_gain_db: Annotated[Range, _within(-20, 20)] = None  # the gain of I over that of Q
    iq_phase_deg: Annotated[Range, _within(-45, 45)] = None  # how far the Q axis leans towards I
    snr_db: Annotated[Range, _within(-100, 200)] = None  # mean power over that of white noise in the whole band
    adc_headroom_db: Annotated[Range, _within(-60, 40)] = None  # an 8-bit ADC's full scale over the peak; < 0 clips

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
