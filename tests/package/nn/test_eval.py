import numpy as np
import pytest
import torch

import rffm
from rffm.data import Dataset, Encoder
from rffm.errors import ArgumentError, UnknownLabelError
from rffm.nn.eval import evaluate
from rffm.nn.eval.accuracy import compute_accuracy, compute_accuracy_on_cross_sections, compute_topk_accuracy
from rffm.nn.eval.confusion import compute_confusion
from rffm.nn.model import Model
from rffm.report.classifier import draw_accuracy, draw_confusion

LE = Encoder(["c", "a", "b"], "Modulation")  # the data has no b
LOGITS = np.array([[3, 2, 1], [2, 3, 1], [1, 2, 3], [1, 3, 2], [0, 0, 0]], float)
LABELS = [0, 0, 0, 1, 1]


class Echo(Model):
    """Its logits are the samples of I, divided by those of Q."""

    seen = 0

    def forward(self, x):
        self.seen += len(x)
        return x[:, 0, 0] / x[:, 0, 1]


@pytest.fixture
def data():
    x = np.stack([LOGITS, np.ones_like(LOGITS)], 1)
    return Dataset.from_numpy(x, Modulation=LE.decode(LABELS), SNR=[10, 10, -4, 0, 0], CFO=[1, np.nan, 1, 1, np.nan])


@pytest.mark.parametrize("batch_size", [1, np.int64(2), 512])
def test_every_figure_comes_from_one_pass(data, batch_size, monkeypatch):
    monkeypatch.setattr("rffm.nn.model.base.CPU_SAMPLES", 12)
    model, state = Echo(3, 3), torch.get_rng_state()
    result = evaluate(model, data, LE, batch_size)
    assert (result.accuracy, result.top_k(2), result.top_k(3)) == (0.4, 0.8, 1)
    assert (result.predictions.tolist(), result.counts.tolist()) == ([0, 1, 2, 1, 0], [[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    assert result.loss == pytest.approx(torch.nn.functional.cross_entropy(torch.tensor(LOGITS), torch.tensor(LABELS)))
    assert list(result.by("SNR").itertuples(name=None)) == [(-4, 0, 1), (0, 0.5, 2), (10, 0.5, 2)]
    assert result.by("CFO")["count"].tolist() == [3, 2]
    assert model.seen == 5 and torch.equal(state, torch.get_rng_state())


def test_the_functions_of_rfml(data):
    model, mask = Echo(3, 3), data.df.SNR >= 0
    assert type(compute_accuracy(model, data, LE)) is float
    assert (compute_accuracy(model, data, LE, mask=mask), compute_topk_accuracy(model, data, LE, 2, mask=mask)) == (
        0.5,
        1,
    )
    assert compute_accuracy_on_cross_sections(model, data + data, LE, "SNR") == ([0.5, 0, 0.5], [10, -4, 0])
    assert compute_accuracy_on_cross_sections(model, data, LE, "SNR", mask=mask) == ([0.5, 0.5], [10, 0])
    np.testing.assert_array_equal(compute_confusion(model, data, LE), [[1 / 3] * 3, [0.5, 0.5, 0], [0, 0, 0]])
    assert compute_confusion(model, data, LE, mask=mask.to_numpy())[0].tolist() == [0.5, 0.5, 0]


def test_a_result_outlives_edits_to_the_data(data):
    result = evaluate(Echo(3, 3), data, LE)
    data.df.loc[:, "SNR"] = 0
    assert result.by("SNR").index.tolist() == [-4, 0, 10]


def test_bad_input_is_named_before_any_inference(data):
    model = Echo(3, 3)
    for act, message in [
        (lambda: compute_topk_accuracy(model, data, LE, 4), "only 3 classes"),
        (lambda: compute_topk_accuracy(model, data, LE, 0), "k must be"),
        (lambda: compute_accuracy_on_cross_sections(model, data, LE, "Gain"), "no column 'Gain'"),
        (lambda: compute_accuracy(model, data, LE, mask=data.df.SNR > 99), "selects no examples"),
        (lambda: compute_accuracy(model, data.df, LE), "DataFrame in the place of the Dataset"),
        (lambda: compute_accuracy_on_cross_sections(model, data, LE, ["SNR", "CFO"]), "no column"),
        (lambda: compute_accuracy(model, data, LE, batch_size=0), "batch_size must be"),
        (lambda: compute_accuracy(model, Dataset(data.df[:0]), LE), "no examples"),
        (lambda: compute_accuracy(Echo(4, 3), data, LE), "takes 4 samples, and the examples have 3"),
        (lambda: compute_accuracy(model, data, Encoder(["a", "c"], "Modulation")), "3 classes and the encoder 2"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            act()
    with pytest.raises(UnknownLabelError, match="unknown labels: 'c'"):
        evaluate(model, data, Encoder(["a", "b", "d"], "Modulation"))
    assert model.seen == 0


def test_a_model_with_other_outputs_than_it_says(data):
    with pytest.raises(ArgumentError, match=r"gave shape \(5, 3\)"):
        evaluate(Echo(3, 2), data, Encoder(["a", "c"], "Modulation"))


@pytest.mark.parametrize(("value", "stage"), [(np.nan, "input"), (0, "forward")])
def test_what_is_not_finite_is_not_counted(data, value, stage):
    data.df["Q"][3][0] = value
    with pytest.raises(rffm.NonFiniteError, match=f"{stage} check .* index 3"):
        evaluate(Echo(3, 3), data, LE, batch_size=2)


def test_outputs_of_nan_predict_no_class():
    with pytest.raises(rffm.NonFiniteError, match="example 1"):
        Echo(3, 3).predict(torch.tensor([1.0, 0]).view(2, 1, 1, 1).expand(2, 1, 2, 3))


def test_pictures_take_any_text(tmp_path):
    names = [r"$\nosuch_{$", "_b" * 40, 3]  # mathtext would raise on the first
    draw_confusion([[2, 1, 0], [0, 0, 0], [0, 1, 5]], names, tmp_path / "confusion.png")
    draw_accuracy({names[0]: ([10, 0], [1, 0.5]), "b": ([5], [0])}, names[0], tmp_path / "numbers.png")
    draw_accuracy({"a": ([*names, np.nan], [1, 0.5, 0, 0])}, "File", tmp_path / "names.png")
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"] * 3
    with pytest.raises(rffm.RffmError, match="does not fit 3 labels"):
        draw_confusion(np.eye(2), names, tmp_path / "other.png")
    with pytest.raises(rffm.RffmError, match="accuracy for every value"):
        draw_accuracy({"a": ([1], [])}, "SNR", tmp_path / "other.png")
    with pytest.raises(rffm.RffmError, match="values first"):
        draw_accuracy({"a": ([0.2, 0.9], [0, 10])}, "SNR", tmp_path / "other.png")
