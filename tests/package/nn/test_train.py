import copy
import re
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import rffm
from rffm.data import Dataset, Encoder
from rffm.errors import ArgumentError, UnknownLabelError
from rffm.nn.eval import compute_accuracy, evaluate
from rffm.nn.model import build_model
from rffm.nn.train import ProgressTrainingListener
from rffm.nn.train.base import TrainingStrategy
from rffm.nn.train.factory import build_trainer
from rffm.nn.train.printing_training_listener import PrintingTrainingListener
from rffm.nn.train.standard import StandardTrainingStrategy
from rffm.nn.train.training_listener import TrainingListener
from tests.package.nn.small import Linear

LE = Encoder(["down", "up"], "Modulation")


def signs(count=32, sign=1):
    """The sign of the samples gives the class."""
    y = np.arange(count) % 2
    x = np.random.default_rng(count).normal(sign * (2 * y[:, None, None] - 1), 0.5, (count, 2, 8))
    return Dataset.from_numpy(x, Modulation=LE.decode(y))


class Log:
    """It has only rfml's callbacks, and takes only keywords."""

    def __init__(self):
        self.calls = []

    def on_epoch_completed(self, *, mean_loss, epoch):
        self.calls.append(("epoch", epoch, mean_loss))

    def on_validation_completed(self, *, mean_loss, epoch):
        self.calls.append(("validation", epoch, mean_loss))

    def on_training_completed(self, *, best_loss, best_epoch, total_epochs):
        self.calls.append(("end", best_epoch, best_loss, total_epochs))


def train(model, training=None, validation=None, listeners=(), kind=StandardTrainingStrategy, **settings):
    trainer, log = kind(**{"max_epochs": 2, "batch_size": 8, "gpu": False, "seed": 0} | settings), Log()
    for listener in (log, *listeners):
        trainer.register_listener(listener)
    assert trainer(model=model, training=training or signs(), validation=validation or signs(10), le=LE) is None
    return log.calls


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Linear(8, 2)


@pytest.mark.parametrize("name", ["CNN", "CLDNN"])
def test_the_models_learn_with_the_default_gpu_setting_and_write_no_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, training = build_model(name, 8, 2), signs()
    training.df["I"][0][:] = training.df["Q"][0][:] = 0  # a silent example does no harm
    train(model, training, gpu=True, max_epochs=4)
    assert (model.training, model.device.type == "cuda") == (False, torch.cuda.is_available())
    assert (compute_accuracy(model, signs(20), LE), list(tmp_path.iterdir())) == (1, [])


def test_it_is_adam_on_the_mean_cross_entropy(model):
    model.layers[1].bias.requires_grad_(False)  # BatchNorm cancels it, so its gradient is rounding noise
    twin, (x, y) = copy.deepcopy(model), signs().as_torch(LE).tensors
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(twin(x), y).backward()
        optimizer.step()
    train(model, lr=0.01, max_epochs=3, batch_size=32)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_listeners_hear_of_each_epoch_and_their_number(model):
    calls = train(model, listeners=[TrainingListener()], lr=0.05)
    assert [call[:2] for call in calls[:-1]] == [("epoch", 0), ("validation", 0), ("epoch", 1), ("validation", 1)]
    assert calls[-1] == ("end", 1, calls[-2][2], 2)


def test_it_stops_early_with_the_best_weights(model):
    opposite = signs(11, sign=-1)
    calls = train(model, validation=opposite, lr=0.05, max_epochs=50, patience=3)
    assert calls[-1] == ("end", 0, calls[1][2], 4)
    x, y = opposite.as_torch(LE).tensors  # batches of 8 and 3 examples weigh as 8 and 3
    assert calls[1][2] == pytest.approx(cross_entropy(model.outputs(x), y).item(), rel=1e-5) != calls[-2][2]


@pytest.mark.parametrize(("count", "sizes"), [(10, [8, 2]), (17, [8, 9])])
def test_the_mean_loss_is_over_examples_and_no_batch_has_only_one(model, count, sizes):
    class Sizes(StandardTrainingStrategy):
        def learn(self, model, optimizer, x, y):
            super().learn(model, optimizer, x, y)
            return torch.tensor(float(len(x)))

    assert train(model, signs(count), kind=Sizes)[0][2] == pytest.approx(np.average(sizes, weights=sizes))


def test_an_epoch_has_each_example_once_in_a_new_order():
    data = Dataset.from_numpy(np.arange(20).repeat(2).reshape(20, 2, 1), Modulation=LE.labels * 10)
    trainer = StandardTrainingStrategy(batch_size=8)
    first, second = ([*map(torch.cat, zip(*trainer.batches(data, LE), strict=True))] for _ in range(2))
    numbers = first[0][:, 0, 0, 0].long()
    assert sorted(numbers.tolist()) == list(range(20)) and torch.equal(first[1], numbers % 2)
    assert not torch.equal(first[0], second[0])


def test_a_subclass_brings_its_optimizer_and_batches(model):
    class Still(StandardTrainingStrategy):
        def make_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 0)

        def batches(self, data, le):
            yield torch.zeros(4, 1, 2, 8), torch.zeros(4, dtype=torch.long)

    before = copy.deepcopy(list(model.parameters()))
    assert train(model, kind=Still)[0][2] == pytest.approx(np.log(2), abs=1e-4)
    torch.testing.assert_close(list(model.parameters()), before)


def test_a_seed_repeats_a_run_and_leaves_the_generator_alone(model):
    state = torch.get_rng_state()
    first, again, other = (train(copy.deepcopy(model), seed=seed) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())
    assert train(copy.deepcopy(model), seed=None) != train(copy.deepcopy(model), seed=None)


def test_validation_builds_no_graph_and_a_double_model_trains(model):
    modes = set()
    model.register_forward_hook(lambda module, x, out: modes.add((module.training, out.requires_grad, out.dtype)))
    train(model.double())
    assert modes == {(True, True, torch.float64), (False, False, torch.float64)}


def test_a_frozen_part_stays_as_it_is():
    model = build_model("CLDNN", 8, 2)
    model.freeze()
    before = copy.deepcopy(model.state_dict())
    train(model)
    changed = {key.split(".")[0] for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"dense1", "bn4", "dense2"}


def test_a_loss_that_is_not_finite_is_an_error_and_loads_no_older_weights(model):
    class Ruin(TrainingListener):
        def on_validation_completed(self, mean_loss, epoch):
            self.loss = mean_loss

        def on_batch_completed(self, examples, total, epoch):
            if epoch == 1:
                model.layers[1].weight.data.fill_(np.nan)

    model.save()
    with pytest.raises(rffm.NonFiniteError, match="training loss of epoch 1"):
        train(model, listeners=[ruin := Ruin()])
    assert evaluate(model, signs(10), LE).loss == pytest.approx(ruin.loss)


def test_stopping_before_batch_norm_has_caught_up_earns_a_warning():
    torch.manual_seed(0)
    faint = Dataset(signs().df.assign(I=lambda df: df.I / 200, Q=lambda df: df.Q / 200))
    with pytest.warns(UserWarning, match="only guesses"):
        train(build_model("CLDNN", 8, 2), faint, faint, max_epochs=8, batch_size=np.int64(512))


def test_bad_data_is_refused_before_training(model):
    before, strange = copy.deepcopy(model.state_dict()), signs()
    strange.df.loc[0, "Modulation"] = "left"
    with pytest.raises(UnknownLabelError, match="'left'"):
        train(model, validation=strange)
    torch.testing.assert_close(model.state_dict(), before)
    for other, message in (
        (Linear(8, 3), "3 classes"),
        (Linear(9, 2), "9 samples"),
        (model.requires_grad_(False), "learn"),
    ):
        with pytest.raises(ArgumentError, match=message):
            train(other)


def test_build_trainer():
    trainer = build_trainer("Standard", batch_size=4, seed=3)
    assert isinstance(trainer, StandardTrainingStrategy) and isinstance(trainer, TrainingStrategy)
    settings = trainer.lr, trainer.max_epochs, trainer.patience, trainer.batch_size, trainer.gpu, trainer.seed
    assert settings == (0.001, 50, 5, 4, True, 3)
    with pytest.raises(ArgumentError, match="instance"):
        trainer.register_listener(PrintingTrainingListener)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "adversarial"}, "no adversarial training"),
        ({"strategy": "other"}, "no strategy 'other'"),
        ({"momentum": 0.9}, "unexpected keyword argument 'momentum'"),
        *(({name: 0}, f"{name} must be") for name in ("lr", "max_epochs", "patience", "batch_size")),
        ({"lr": 1}, "lr must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        build_trainer(**{"strategy": "standard"} | settings)


def test_the_printing_listener(model, capsys):
    calls = train(model, listeners=[PrintingTrainingListener()])
    assert re.findall(r"loss (\S+)", capsys.readouterr().out) == [f"{call[2]:.3f}" for call in calls]


def test_progress_in_a_pipe_is_plain_lines(model, capsys, monkeypatch):
    monkeypatch.setattr("rffm.display.SECONDS_BETWEEN_LINES", -1)
    calls = train(model, listeners=[ProgressTrainingListener()], max_epochs=1, batch_size=20)
    assert capsys.readouterr().out.splitlines() == [
        "epoch 0: example 20/32",
        "epoch 0: example 32/32  0:00:00 left",
        f"epoch 0: training loss {calls[0][2]:.3f}",
        f"epoch 0: validation loss {calls[1][2]:.3f}",
        f"trained for 1 epoch, and kept epoch 0, with loss {calls[1][2]:.3f}",
    ]


def test_an_interrupted_bar_gives_the_terminal_back(model, capsys, monkeypatch):
    class Stop(TrainingListener):
        def on_epoch_completed(self, mean_loss, epoch):
            raise KeyboardInterrupt

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stdout = sys.stdout
    with pytest.raises(KeyboardInterrupt):
        train(model, listeners=[ProgressTrainingListener(), Stop()])
    out = capsys.readouterr().out
    assert "32/32" in out and "\x1b[?25h" in out and sys.stdout is stdout  # the cursor shows again
