# small, with the objective and the data of mini-contrastive.
extends: small
objective:
  name: contrastive
  group: 32
data:
  batch_size: 128
  metadata_dropout: 1
  pulse_fraction: 0.5
  augment:
    phase_deg: [-180, 180]
    carrier_offset: [-0.5, 0.5]
    snr_db: [-3, 33]
    adc_headroom_db: [-9, 36]
