"""A pretrained model at work."""
