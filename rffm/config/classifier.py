"""The settings of `rffm finetune` and `rffm train-classifier`. docs/finetuning.md says what each means."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from rffm.config.impairments import Impairments
from rffm.config.loading import overridden, validate_as
from rffm.config.schema import Auto, Count, Datatype, Machine, Number, Positive, Section, UnderOne


class ClassifierModelConfig(Section):
    freeze: bool = False
    pretrained: bool = True


class ClassifierOptimizerConfig(Section):
    learning_rate: Annotated[Positive, Field(lt=1)] | Auto = "auto"
    weight_decay: Annotated[Number, Field(ge=0)] = 0.05
    clip_norm: Positive | None = 1.0


class ClassifierDataConfig(Section):
    window: Annotated[Count, Field(le=2**20)] | Auto = "auto"
    batch_size: Annotated[Count, Field(ge=2)] | Auto = "auto"
    validation_share: UnderOne = 0.1
    remove_carrier: bool | Auto = "auto"
    remove_dc: bool | Auto = "auto"
    detect: bool | Auto = "auto"
    model_rate: Positive | Auto = "auto"
    roll: bool = True
    augment: Impairments = Impairments(phase_deg=(-180, 180), snr_db=(3, 30))
    labels: Literal["auto", "folders", "annotations"] = "auto"
    datatype: Datatype | None = None
    sample_rate: Positive | None = None


class ClassifierTrainConfig(Section):
    steps: Count | Auto = "auto"
    label_smoothing: UnderOne = 0.1
    micro_batch_tokens: Count | Auto = "auto"


class ClassifierConfig(Machine):
    task: str = "classification"
    model: ClassifierModelConfig = ClassifierModelConfig()
    optimizer: ClassifierOptimizerConfig = ClassifierOptimizerConfig()
    data: ClassifierDataConfig = ClassifierDataConfig()
    train: ClassifierTrainConfig = ClassifierTrainConfig()


def classifier_config(overrides: Iterable[str] = ()) -> ClassifierConfig:
    """The defaults, with overrides such as `train.steps=100`."""
    return validate_as(ClassifierConfig, overridden(ClassifierConfig().model_dump(), overrides))
