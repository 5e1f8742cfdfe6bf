"""The architectures, and what `Model` gives them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rffm
from bench.classifier_baseline import BASELINES
from rffm.nn.model import CLDNN, CNN, Model, build_model

each_model = pytest.mark.parametrize("name", BASELINES)

RFML_LOGITS = {
    "CNN": "0.823776 0.399076 -0.053160 0.168090 -0.187802 0.171730 0.088423 -0.091505 -0.170263 0.061375 -0.040800",
    "CLDNN": "0.824280 0.105450 -0.017299 0.077982 0.108444 0.004609 0.085551 -0.011548 0.217775 -0.070895 0.036062",
}


class Own(Model):
    """As a user of rfml would write it."""

    def __init__(self, input_samples, n_classes):
        super().__init__(input_samples=input_samples, n_classes=n_classes)
        self.features = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Dropout())
        self.head = nn.Linear(4 * self.input_samples, self.n_classes)

    def forward(self, x):
        return self.head(self.features(x).flatten(1))

    def _freeze(self):
        for parameter in self.features.parameters():
            parameter.requires_grad = False

    def _unfreeze(self):
        for parameter in self.parameters():
            parameter.requires_grad = True


def examples(count, samples=8):
    return torch.randn(count, 1, 2, samples, generator=torch.Generator().manual_seed(count))


def learn(model, x):
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), torch.arange(len(x)) % model.n_classes).backward()
    optimizer.step()


@each_model
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-5)])
def test_rfmls_logits(name, dtype, tolerance):
    model = build_model(name, 128, 11).to(dtype)
    for j, (key, x) in enumerate(model.state_dict().items()):
        s = torch.sin((0.7 * torch.arange(x.numel(), dtype=torch.float64) ** 2) % 1000 + j).view(x.shape)
        if x.dim() == 1:
            x.copy_(1 + s / 4 if key.endswith((".weight", "running_var")) else s / 10)
        elif x.dim() > 1:
            x.copy_(s / x[0].numel() ** 0.5)
    n = torch.arange(128, dtype=torch.float64)
    x = torch.stack([0.5 * torch.cos(0.3 * n + 0.01 * n**2), 0.25 * torch.sin(0.2 * n) + 0.1])
    expected = torch.tensor([float(word) for word in RFML_LOGITS[name].split()], dtype=dtype)
    for count in 1, 16:  # on the plain layers, and on the kernels
        assert_close(model.outputs(x.expand(count, 1, 2, 128)), expected.expand(count, 11), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "keys", "total", "unfrozen", "large"),
    [(CNN, 22, 2_914_299, 2_625_035, 21_267_720), (CLDNN, 33, 406_822, 364_043, 6_350_414)],
)
def test_rfmls_sizes(kind, keys, total, unfrozen, large):
    with torch.device("meta"):
        model = kind(128, 11)
        assert kind(1024, 24).n_parameters == large
    assert (model.input_samples, model.n_classes, model.device.type) == (128, 11, "meta")
    assert (len(model.state_dict()), model.n_parameters, model.n_trainable_parameters) == (keys, total, total)
    model.freeze()
    assert (model.n_parameters, model.n_trainable_parameters) == (total, unfrozen)
    assert str(model).endswith(f"{unfrozen:,} trainable, {total - unfrozen:,} fixed, {total:,} in total")
    with pytest.raises(AttributeError):
        model.n_classes = 3


@each_model
def test_a_seed_gives_the_plain_layers_weights_in_their_order(name):
    states = []
    for build in lambda: build_model(name, 8, 3), lambda: BASELINES[name](8, 3):
        torch.manual_seed(5)
        states.append(build().state_dict())
    assert list(states[0]) == list(states[1])
    assert_close(*states, rtol=0, atol=0)


def test_the_factory_takes_any_case_and_two_classes():
    assert (type(build_model("cnn", 8, 2)), type(build_model(model_name="ClDnn", input_samples=8, n_classes=2))) == (
        CNN,
        CLDNN,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet", 8, 3), "choose CNN or CLDNN"),
        (("cnn", 0, 3), "input_samples"),
        (("cnn", 8.5, 3), "input_samples"),
        (("cldnn", 8, 1), "2 classes"),
        (("cldnn", 8, -1), "n_classes"),
    ],
)
def test_the_factory_refuses(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        build_model(*arguments)
    assert isinstance(caught.value, rffm.RffmError)


@pytest.mark.parametrize("kind", [CNN, CLDNN, Own])
def test_outputs_are_in_eval_mode_without_gradients_from_any_type(kind):
    model, x = kind(8, 3), examples(5)
    outputs = model.outputs(x)
    assert not model.training and not outputs.requires_grad
    assert_close(outputs, model(x))
    assert_close([model.outputs(x.double()), model.outputs(x.numpy())], [outputs] * 2)
    assert_close(model.outputs((9 * x).short()), model.outputs((9 * x).trunc()))
    assert_close(model.predict(x), outputs.argmax(1))
    assert (model.outputs(x[:0]).shape, model.predict(x[:0]).shape) == ((0, 3), (0,))


def test_outputs_take_a_large_batch_in_parts(monkeypatch):
    model, x, sizes = Own(8, 3).eval(), examples(10), []
    expected = model(x)
    monkeypatch.setattr("rffm.nn.model.base.CPU_SAMPLES", 2 * 16)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert_close(model.outputs(x), expected)
    assert sizes == [4, 4, 2]


@each_model
@pytest.mark.parametrize(
    "x",
    [
        examples(2, 9),
        examples(2)[:, 0],
        torch.ones(()),
        examples(2).cfloat(),
        torch.ones(2, 9).cfloat(),
        torch.ones(2, 8),
    ],
)
def test_a_wrong_input_gets_a_clear_error(name, x):
    with pytest.raises(RuntimeError, match=r"takes (shape \(batch, 1, 2, 8\)|a real tensor)") as caught:
        build_model(name, 8, 3).outputs(x)
    assert isinstance(caught.value, rffm.RffmError) and isinstance(caught.value, ValueError)


def test_only_the_cnn_ignores_gain():
    cnn, cldnn, x = CNN(8, 3), CLDNN(8, 3), examples(2)
    assert_close(cnn.outputs(1e-20 * x), cnn.outputs(1e20 * x))
    assert not torch.allclose(cldnn.outputs(x), cldnn.outputs(100 * x))


@each_model
@pytest.mark.parametrize("count", [4, 128])
def test_a_silent_example_does_not_ruin_training(name, count):
    model, x = build_model(name, 8, 3), examples(count)
    x[0] = 0
    learn(model, x)
    assert all(value.isfinite().all() for value in model.state_dict().values())


@each_model
@pytest.mark.parametrize("samples", [1, 8])
def test_one_example_is_a_training_batch(name, samples):
    model = build_model(name, samples, 3)
    learn(model, examples(1, samples))
    assert model.conv1.weight.grad.any() and model.outputs(examples(2, samples)).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "learning"),
    [(CNN, {"dense1", "n3", "dense2"}), (CLDNN, {"dense1", "bn4", "dense2"}), (Own, {"head"})],
)
@pytest.mark.parametrize("count", [4, 128])
def test_frozen_layers_stay_put_with_their_statistics(kind, learning, count):
    def moved():
        before = copy.deepcopy(model.state_dict())
        learn(model, examples(count))
        return {key for key, x in model.state_dict().items() if not torch.equal(x, before[key])}

    model = kind(8, 3)
    model.freeze()
    assert model.is_frozen and {key.split(".")[0] for key in moved()} == learning
    nn.Sequential(model).eval().train()
    assert {key.split(".")[0] for key in moved()} == learning
    model.unfreeze()
    assert not model.is_frozen and moved() >= {key for key in model.state_dict() if "bias" not in key}


def test_a_model_without_hooks_or_parameters_freezes_nothing():
    model = Model(8, 3)
    assert model.device == torch.device("cpu")
    model.layer = nn.Linear(1, 1)
    model.freeze()
    assert model.is_frozen and model.n_trainable_parameters == 2


@each_model
def test_complex_examples_go_straight_in(name):
    model, x = build_model(name, 8, 3).eval(), examples(3)
    tensor = torch.complex(x[:, 0, 0], x[:, 0, 1])
    read_only = np.frombuffer(tensor.numpy().astype(">c16").tobytes(), ">c16").reshape(3, 8)
    for given in tensor, tensor.conj().resolve_conj().conj(), read_only, np.asfortranarray(tensor.numpy()[::-1])[::-1]:
        assert_close([model.outputs(given), model(given)], [model(x)] * 2)
        assert torch.equal(model.predict(given), model.predict(x))
