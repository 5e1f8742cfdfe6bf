"""Plots. They take arrays, and know nothing of files or models."""

from rffm.report.spectrogram import Box, draw_spectrogram, spectrogram

__all__ = ["Box", "draw_spectrogram", "spectrogram"]
