"""Adam on the cross-entropy, with early stopping."""

import copy
import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from rffm.config.schema import Machine
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, NonFiniteError, check_count, check_fraction, check_seed
from rffm.nn.eval.evaluation import check_fit, evaluate
from rffm.nn.model import Model
from rffm.nn.train.base import TrainingStrategy
from rffm.runtime import device_of
from rffm.transfers import upload

STEPS_BETWEEN_CHECKS = 100  # reading the loss makes the host wait for a GPU
NO_BETTER_THAN_GUESSING = (
    "the model fits the training data, but only guesses in validation. If the input is faint, BatchNorm's statistics "
    "need a hundred steps or more: scale the samples to about 1, lower batch_size, or raise patience"
)


class StandardTrainingStrategy(TrainingStrategy):
    """Trains until `patience` epochs in a row bring no lower validation loss, and ends with the best epoch's weights.

    With no validation data, it runs every epoch and keeps the last.
    `gpu` uses a GPU if there is one. With a `seed`, all that draws from torch's generator in training is repeatable,
    and that generator is left as it was. A subclass overrides `make_optimizer`, `batches` or `learn`.
    """

    def __init__(
        self,
        lr: float = 0.001,
        max_epochs: int = 50,
        patience: int = 5,
        batch_size: int = 512,
        gpu: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_fraction("lr", lr)
        check_seed(seed)
        for name, value in ("max_epochs", max_epochs), ("patience", patience), ("batch_size", batch_size):
            check_count(name, value)
        self.lr, self.max_epochs, self.patience, self.batch_size = lr, max_epochs, patience, int(batch_size)
        self.gpu, self.seed = gpu, seed

    def __call__(self, model: Model, training: Dataset, validation: Dataset | None, le: Encoder) -> None:
        for data in [training] if validation is None else [training, validation]:  # not an epoch later
            check_fit(model, data, le)
            data.labels(le)
        if not model.n_trainable_parameters:
            raise ArgumentError("the model has no parameter that can learn. Unfreeze it")
        on_gpu = self.gpu and torch.cuda.is_available()
        if not (on_gpu and model.device.type == "cuda"):  # one that is on a GPU stays on that one
            model.to(device_of(Machine(device="cuda" if on_gpu else "cpu")))
        with torch.random.fork_rng([model.device] if on_gpu else [], enabled=self.seed is not None):
            if self.seed is not None:
                torch.manual_seed(self.seed)
            self._train(model, training, validation, le)

    def make_optimizer(self, model: Model) -> Optimizer:
        return Adam([parameter for parameter in model.parameters() if parameter.requires_grad], self.lr, fused=True)

    def batches(self, data: Dataset, le: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one epoch of examples (B, 1, 2, T) and class indices (B,), on the CPU."""
        labels, parts = torch.from_numpy(data.labels(le)), list(torch.randperm(len(data)).split(self.batch_size))
        if len(parts[-1]) == 1 < self.batch_size:  # BatchNorm cannot learn from one example
            parts[-2:] = [torch.cat(parts[-2:])]
        for rows in parts:
            yield data.signals(rows), labels[rows]

    def epoch_size(self, data: Dataset) -> int:
        """Return how many examples `batches` yields, for the listeners."""
        return len(data)

    def learn(self, model: Model, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
        """Make one update from a batch on the model's device, and return its mean loss, detached."""
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def _train(self, model: Model, training: Dataset, validation: Dataset | None, le: Encoder) -> None:
        optimizer = self.make_optimizer(model)
        best_loss, best_epoch, best_weights = math.inf, 0, copy.deepcopy(model.state_dict())
        try:
            for epoch in range(self.max_epochs):
                loss = training_loss = self._epoch(model, optimizer, training, le, epoch)
                self.notify("on_epoch_completed", mean_loss=loss, epoch=epoch)
                if validation is not None:
                    loss = evaluate(model, validation, le, self.batch_size).loss
                    self.notify("on_validation_completed", mean_loss=loss, epoch=epoch)
                if validation is None or loss < best_loss:
                    best_loss, best_epoch, best_weights = loss, epoch, copy.deepcopy(model.state_dict())
                elif epoch - best_epoch >= self.patience:
                    break
        except BaseException as error:
            self.notify("on_training_interrupted")
            if isinstance(error, NonFiniteError):  # the weights may be ruined
                model.load_state_dict(best_weights)
            raise
        finally:
            model.zero_grad()
            model.eval()
        model.load_state_dict(best_weights)
        fits_only_in_training = 2 * training_loss < math.log(len(le)) < 1.05 * best_loss
        if fits_only_in_training and evaluate(model, validation or training, le).accuracy < 1.25 / len(le):
            warnings.warn(NO_BETTER_THAN_GUESSING, stacklevel=3)
        self.notify("on_training_completed", best_loss=best_loss, best_epoch=best_epoch, total_epochs=epoch + 1)

    def _epoch(self, model: Model, optimizer: Optimizer, data: Dataset, le: Encoder, epoch: int) -> float:
        """Train for one epoch, and return the mean loss of its examples."""
        model.train()
        like, total = next(model.parameters()), self.epoch_size(data)
        summed, examples = torch.zeros((), dtype=torch.float64, device=like.device), 0
        for step, (x, y) in enumerate(self.batches(data, le), 1):
            x, y = upload(x, like.device).to(like.dtype), upload(y, like.device)
            summed += len(y) * self.learn(model, optimizer, x, y)
            examples += len(y)
            if step % STEPS_BETWEEN_CHECKS == 0:
                _finite(summed, epoch)
            self.notify("on_batch_completed", examples=examples, total=total, epoch=epoch)
        return _finite(summed, epoch) / examples


def _finite(loss: Tensor, epoch: int) -> float:
    if not math.isfinite(value := loss.item()):
        raise NonFiniteError("forward", f"the training loss of epoch {epoch}. Lower lr, or scale the input to about 1")
    return value
