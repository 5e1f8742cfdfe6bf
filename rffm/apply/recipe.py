"""How the commands train a classifier: a set number of steps on augmented windows."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from rffm import signals
from rffm.apply.classifier import Classifier
from rffm.config.classifier import ClassifierConfig
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ConfigError
from rffm.nn.model import Model
from rffm.nn.train import StandardTrainingStrategy
from rffm.runtime import device_of, dtype_of

FEWEST_STEPS, FEWEST_PASSES = 1000, 10
BATCH_SIZES = 24, 512
ROUNDS = 5  # the listeners hear of each as an epoch
WARMUP_SHARE = 0.1
LEARNING_RATES = {"backbone": 1.5e-3, "probe": 1e-2, "cnn": 2e-3, "cldnn": 3e-3}


class Recipe(StandardTrainingStrategy):
    """AdamW, with a rate that rises over a tenth of the steps and then falls to zero."""

    def __init__(self, config: ClassifierConfig, classifier: Classifier, examples: int) -> None:
        steps, size, rate = config.train.steps, config.data.batch_size, config.optimizer.learning_rate
        if size == "auto":
            size = min(max(examples * FEWEST_PASSES // FEWEST_STEPS, BATCH_SIZES[0]), BATCH_SIZES[1])
        if rate == "auto":
            name = classifier.card.architecture
            rate = LEARNING_RATES[name if isinstance(name, str) else "probe" if classifier.is_frozen else "backbone"]
        self.steps = max(FEWEST_STEPS, FEWEST_PASSES * examples // size) if steps == "auto" else steps
        self.config, self._taken, self._round = config, 0, math.ceil(self.steps / ROUNDS)
        self._device = device_of(config)
        self._bf16 = dtype_of(config.precision, self._device) == torch.bfloat16
        rounds = math.ceil(self.steps / self._round)
        super().__init__(rate, rounds, batch_size=size, gpu=self._device.type == "cuda", seed=config.seed)

    def __call__(self, model: Model, training: Dataset, validation: Dataset | None, le: Encoder) -> None:
        self._taken, self._rows = 0, _endless(len(training), self.batch_size)
        self._forward = torch.compile(model) if self.config.compile is True else model
        try:
            super().__call__(model.to(self._device), training, validation, le)
        except torch._dynamo.exc.TorchDynamoException as error:
            problem = str(error).strip().partition("\n")[0]
            raise ConfigError(f"compile: the model does not compile ({type(error).__name__}: {problem})") from error

    def make_optimizer(self, model: Model) -> Optimizer:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return AdamW(parameters, self.lr, weight_decay=self.config.optimizer.weight_decay, fused=True)

    def epoch_size(self, data: Dataset) -> int:
        return self.batch_size * min(self._round, self.steps - self._taken)

    def batches(self, data: Dataset, le: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
        labels = torch.from_numpy(data.labels(le))
        for _ in range(self.epoch_size(data) // self.batch_size):
            rows = next(self._rows)
            yield data.signals(rows), labels[rows]

    def learn(self, model: Model, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
        done, self._taken = self._taken / self.steps, self._taken + 1
        rising, falling = self._taken / (WARMUP_SHARE * self.steps), (1 - done) / (1 - WARMUP_SHARE)
        optimizer.param_groups[0]["lr"] = self.lr * min(rising, 1, falling)
        x = self._augment(x)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self._bf16):
            loss = F.cross_entropy(self._forward(x), y, label_smoothing=self.config.train.label_smoothing)
        optimizer.zero_grad()
        loss.backward()
        if clip_norm := self.config.optimizer.clip_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip_norm, foreach=True)
        optimizer.step()
        return loss.detach()

    def _augment(self, x: Tensor) -> Tensor:
        samples, (count, _, _, size) = torch.complex(x[:, 0, 0], x[:, 0, 1]), x.shape
        if self.config.data.roll:
            shifts = torch.randint(size, (count, 1), device=x.device)
            samples = samples.gather(1, (torch.arange(size, device=x.device) + shifts) % size)
        seeds = torch.randint(2**53, (count,), device=x.device)
        samples = signals.impair(samples, seeds, self.config.data.augment, causal=False)
        return torch.stack([samples.real, samples.imag], dim=1)[:, None]


def _endless(count: int, size: int) -> Iterator[Tensor]:
    """Full batches of row numbers, from one shuffle after another."""
    queue = torch.empty(0, dtype=torch.int64)
    while True:
        while len(queue) < size:
            queue = torch.cat([queue, torch.randperm(count)])
        batch, queue = queue[:size], queue[size:]
        yield batch
