# 0.8 M parameters: a CPU, in minutes.
model:
  name: qwen3_causal_iq
  layers: 4
  width: 128
  query_heads: 2
  kv_heads: 1
  head_width: 64
  feed_forward: 384
  patch_size: 16
optimizer:
  learning_rate: 2e-3
data:
  batch_size: 32
  patches: 64
train:
  steps: 1500
  warmup_steps: 50
