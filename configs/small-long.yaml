# The mainline model on windows four times as long, at the same tokens a step.
extends: small
data:
  batch_size: 64
  patches: 1024
