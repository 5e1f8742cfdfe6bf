"""Generated waveforms."""

from rffm.signals.modulations import MODULATIONS, draws_needed, generate

__all__ = ["MODULATIONS", "draws_needed", "generate"]
