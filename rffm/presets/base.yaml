# 441 M parameters.
extends: small
model:
  layers: 28
  width: 1024
  query_heads: 16
  kv_heads: 8
  head_width: 128
  feed_forward: 3072
optimizer:
  learning_rate: 4e-4  # 0.4 / width
data:
  patches: 1024
train:
  steps: 50_000
  warmup_steps: 1000
