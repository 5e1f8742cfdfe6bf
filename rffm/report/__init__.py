"""Plots. They take arrays, and know nothing of files or models. None uses pyplot, which would look for a display."""

from rffm.report.spectrogram import Box, draw_spectrogram, spectrogram

__all__ = ["Box", "draw_spectrogram", "spectrogram"]
