# A fixture for regression tests.
model:
  name: tiny_causal_iq
  layers: 2
  width: 64
  query_heads: 4
  patch_size: 64
  max_positions: 64
optimizer:
  learning_rate: 2e-3
data:
  batch_size: 16
  patches: 61
train:
  steps: 200
  warmup_steps: 10
