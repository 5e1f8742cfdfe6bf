"""Every setting, with its type, its limits and its default. docs/configuration.md says what each means."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rffm.config.impairments import CHANNEL, Impairments
from rffm.errors import ConfigError

METADATA_FIELDS = ("sample_rate", "center_frequency", "bandwidth")


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


Number = Annotated[float, BeforeValidator(_no_bool)]
Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
UnderOne = Annotated[Number, Field(ge=0, lt=1)]
Auto = Literal["auto"]
Datatype = Annotated[str, Field(pattern=r"^c([iu]8(_[lb]e)?|(f32|f64|[iu]16|[iu]32)_[lb]e)$")]
FilePath = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Component(Section):
    """A section that picks from a registry."""

    name: str
    options: dict[str, Any] = {}  # whatever the entry takes

    def refuse(self, section: str, *keys: str) -> None:
        """Raise if any of these keys is set. An entry that has no use for them would otherwise ignore them."""
        for key in keys:
            if getattr(self, key):
                raise ConfigError(f"{section}.{key}: {self.name} has no such setting")


class ModelConfig(Component):
    name: str = "qwen3_causal_iq"
    layers: Annotated[Count, Field(le=1024)] = 4
    width: Annotated[Count, Field(le=65536)] = 128
    query_heads: Count = 2
    kv_heads: Count | None = None
    head_width: Count | None = None
    feed_forward: Count | None = None
    patch_size: Annotated[Count, Field(le=65536)] = 16
    max_positions: Count | None = None
    recompute: bool = False

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.kv_heads and self.query_heads % self.kv_heads:
            raise ValueError(f"model.kv_heads ({self.kv_heads}) must divide model.query_heads ({self.query_heads})")
        if not self.head_width and self.width % self.query_heads:
            raise ValueError(f"model.query_heads ({self.query_heads}) must divide model.width ({self.width})")
        return self


class ObjectiveConfig(Component):
    name: str = "next_patch_prediction"
    group: Annotated[Count, Field(ge=2)] | None = None  # with it, a batch has two views of each example


class OptimizerConfig(Component):
    name: str = "adamw"
    learning_rate: Annotated[Number, Field(ge=0)] = 1e-3
    weight_decay: Annotated[Number, Field(ge=0)] = 0.01
    betas: tuple[UnderOne, UnderOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    clip_norm: Positive | None = 1.0


class Description(Section):
    """What a user can say of recordings."""

    datatype: Datatype | None = None
    sample_rate: Positive | None = None
    center_frequency: Number | None = None
    bandwidth: Positive | None = None


class SourceConfig(Description):
    path: FilePath
    weight: Annotated[Number, Field(ge=1e-9, le=1e9)] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _a_path_will_do(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DataConfig(Description):
    paths: tuple[FilePath, ...] = ()
    sources: tuple[SourceConfig, ...] = ()
    replace_metadata: bool = True
    batch_size: Count = 32
    patches: Annotated[Count, Field(ge=2)] = 64
    validation_share: UnderOne = 0.1
    split: Literal["content", "time", "shuffle"] = "content"
    skip: Literal["silence", "constant", "nothing"] = "silence"
    metadata_dropout: Fraction = 0.2
    remove_carrier: bool = True
    remove_dc: bool = True
    augment: Impairments = Impairments()
    modulations: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    pulse_fraction: Fraction = 0.0
    channel: Impairments = CHANNEL

    @field_validator("channel", mode="before")
    @classmethod
    def _change_only_what_is_named(cls, value: Any) -> Any:
        return CHANNEL.model_dump() | value if isinstance(value, dict) else value


class TrainConfig(Section):
    start_from: FilePath | None = None
    steps: Count = 1000
    warmup_steps: Whole = 50
    decay_share: Fraction = 0.2
    micro_batch_tokens: Count | Auto = "auto"
    log_every: Count = 10
    validate_every: Count = 500
    validation_batches: Count = 8
    checkpoint_every: Count = 500
    keep_checkpoints: Count = 3
    tensorboard: bool | Auto = "auto"


class Machine(Section):
    """What all training has in common."""

    seed: Whole = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:(0|[1-9]\d?))?)$")] = "auto"
    precision: Literal["auto", "float32", "bf16"] = "auto"
    backend: Literal["auto", "triton", "cpu", "reference"] = "auto"
    compile: bool | Auto = "auto"


class Config(Machine):
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()

    @property
    def window(self) -> int:
        """The samples in a row of a batch."""
        return self.data.patches * self.model.patch_size

    @property
    def views(self) -> int:
        """The rows that each example has in a batch."""
        return 2 if self.objective.group else 1

    @property
    def group_rows(self) -> int:
        """The consecutive rows that a rank or a micro-batch takes together."""
        return self.views * (self.objective.group or 1)

    def with_data(self, **changes: Any) -> Self:
        """Return a copy with other settings of `data`, which are not validated."""
        return self.model_copy(update={"data": self.data.model_copy(update=changes)})

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.recompute and self.compile is True:  # in a graph that holds its own backward, torch ignores it
            raise ValueError("model.recompute needs an uncompiled step: set compile to auto or false")
        limit, prefix = self.model.max_positions, len(METADATA_FIELDS)
        if limit and prefix + self.data.patches > limit:
            window = f"data.patches ({self.data.patches}) and {prefix} metadata positions"
            raise ValueError(f"{window} exceed model.max_positions ({limit})")
        return self


# The settings of `rffm finetune` and `rffm train-classifier`. docs/finetuning.md says what each means.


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
