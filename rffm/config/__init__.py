"""Typed settings, from a preset or a YAML file and overrides."""

from rffm.config.loading import load_config, registered, validate
from rffm.config.schema import Config, DataConfig, ModelConfig, ObjectiveConfig, SourceConfig, TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "SourceConfig",
    "TrainConfig",
    "load_config",
    "registered",
    "validate",
]
