# mini, with the contrastive objective beside next-patch prediction.
extends: mini
objective:
  name: contrastive
  group: 32
optimizer:
  betas: [0.9, 0.95]
data:
  metadata_dropout: 1  # fine-tuning gives none, and a center frequency would give a view's twin away
  pulse_fraction: 0.5
  augment:
    phase_deg: [-180, 180]
    carrier_offset: [-0.5, 0.5]
    snr_db: [-3, 33]
    adc_headroom_db: [-9, 36]
train:
  decay_share: 0.3
