# 25 M parameters: the mainline, for one GPU.
model:
  name: qwen3_causal_iq
  layers: 16
  width: 384
  query_heads: 6
  kv_heads: 2
  head_width: 64
  feed_forward: 1024
  patch_size: 16
optimizer:
  learning_rate: 1e-3  # 0.4 / width
  betas: [0.9, 0.95]
data:
  batch_size: 256
  patches: 256
train:
  steps: 20_000
  warmup_steps: 500
  validate_every: 1000
  checkpoint_every: 1000
