"""Plots. They take arrays, and know nothing of files or models."""

from rffm.report.spectrogram import draw_spectrogram, spectrogram

__all__ = ["draw_spectrogram", "spectrogram"]
