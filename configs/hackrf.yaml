# Captures from `hackrf_transfer -r capture.raw`, which say nothing about themselves.
extends: mini
data:
  datatype: ci8
  sample_rate: 10e6
  center_frequency: 915e6
