"""Typed settings, from a preset or a YAML file and overrides."""

from rffm.config.loading import load_config, registered, validate
from rffm.config.schema import Config, DataConfig, ModelConfig, SourceConfig, TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "ModelConfig",
    "SourceConfig",
    "TrainConfig",
    "load_config",
    "registered",
    "validate",
]
