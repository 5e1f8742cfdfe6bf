import pytest
from hypothesis import given
from hypothesis import strategies as st

import rffm
from tests.support import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=()):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return rffm.load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    assert rffm.load_config(path) != rffm.Config()


def test_every_key_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    for name, value in rffm.Config().model_dump().items():
        for key in [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]:
            assert f"`{key}`" in page


def test_later_settings_win(load, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "a.yaml").write_text("extends: small\nseed: 1\nmodel: {layers: 3, patch_size: 8}")
    (tmp_path / "common" / "b.yaml").write_text("extends: a.yaml\nseed: 2")
    config = load("extends: common/b.yaml\nmodel:\n  layers: 5\ndata:\n", ["model.patch_size=4"])
    assert (config.seed, config.model.layers, config.model.patch_size, config.model.width) == (2, 5, 4, 384)


def test_values_mean_what_people_type(load):
    config = load("seed: 010\ncompile: off\noptimizer: {learning_rate: 3e-4, clip_norm: null}\ntrain: {steps: 1e4}")
    assert (config.seed, config.compile, config.train.steps) == (10, False, 10_000)
    assert (config.optimizer.learning_rate, config.optimizer.clip_norm) == (3e-4, None)
    assert rffm.load_config("mini", ["optimizer.betas=[0.8, .9]"]).optimizer.betas == (0.8, 0.9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(load, encoding):
    assert load("# µs\r\nmodel:\r\n  layers: 7\r\n".encode(encoding)).model.layers == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {layer: 2}", r"model\.layer: unknown key; did you mean model\.layers\?"),
        ("learning_rate: 1", r"did you mean optimizer\.learning_rate\?"),
        ("model.layers: 2", r"model\.layers: in a file, write each part"),
        ("model:\n  layers: 2\n  layers: 3", r"line 3: model\.layers is set twice"),
        ("data: {}\ndata: {}", "data is set twice"),
        ("model: {layers: 0}", r"model\.layers: should be greater than or equal to 1"),
        ("model: {layers: true}", r"model\.layers: must be a number"),
        ("model: {layers: 2.5}", r"model\.layers: "),
        ("model: {query_heads: 4, kv_heads: 3}", r"model\.kv_heads \(3\) must divide"),
        ("model: mini", "model: is a section"),
        ("optimizer: {learning_rate: .nan}", r"optimizer\.learning_rate: "),
        ("optimizer:\n  learning_rate: 0,001", r"optimizer\.learning_rate: "),
        ("optimizer:\n  clip_norm:", r"line 2: optimizer\.clip_norm has no value"),
        ("data: {patches: 1}", r"data\.patches: "),
        ("extends: tiny\ndata: {patches: 62}", r"data\.patches \(62\).*model\.max_positions"),
        ("compile: true\nmodel: {recompute: true}", r"model\.recompute needs"),
        ("data: {sources: [a, {path: b, rate: 1}]}", r"data\.sources\[1\]\.rate: unknown key"),
        ("data: {sources: [{path: b, weight: 1, weight: 2}]}", r"data\.sources\[0\]\.weight is set twice"),
        ("data: {sources: [{weight: 2}]}", r"data\.sources\[0\]\.path: Field required"),
        ("data: {sources: captures}", r"data\.sources: should be a list"),
        ("data: {datatype: cs16}", r"data\.datatype: should be a complex SigMF datatype"),
        ("data: {augment: {snr: 3}}", r"did you mean data\.augment\.snr_db"),
        ("precision: fp16", "precision: should be 'auto', 'float32' or 'bf16'"),
        ("device: gpu", "device: should be auto, cpu, cuda"),
        ("compile: maybe", "compile: .*boolean.*auto"),
        ("extends: run.yaml", "circle"),
        ("extends: huge", "extends: huge is neither a preset"),
        ("- a", "key: value"),
        ("model:\n\tlayers: 2", "line 2"),
        ("model:\n\xa0\xa0layers: 2", "non-breaking space"),
        ("seed:\xa01", "non-breaking space"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        ("a: " + "[" * 5000, "nest more than"),
        ("#" * 100_000, "bytes at most"),
        ("seed: !!python/object/apply:os.getpid []", "no tag"),
        (b"# \xb5s\nseed: 1", "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(rffm.ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.layers"], "KEY=VALUE"),
        (["model.layers="], "KEY=VALUE"),
        (["seed=1", "seed=2"], "seed is set twice"),
        (["modle.layers=2"], "modle: unknown key; did you mean model"),
        (["seed.x=2"], "seed: "),
        (["model.name=qwen"], "model.name: 'qwen' is not registered"),
        (["optimizer.name=sgd"], "optimizer.name: 'sgd' is not registered"),
        (["model.head_width=7"], "model.head_width"),
        (["model.options.x=7"], "model.options: qwen3_causal_iq has no such setting"),
    ],
)
def test_mistaken_overrides_are_named(overrides, message):
    with pytest.raises(rffm.ConfigError, match=message):
        config = rffm.load_config("mini", overrides)
        rffm.build_step(rffm.build_task(config), config)


@given(st.sampled_from(["seed", "model", "optimizer.betas", "x.y"]), st.text("01e.-_:,[]{}&*!?'\" an\n", max_size=12))
def test_any_override_loads_or_is_refused(key, value):
    try:
        assert isinstance(rffm.load_config("tiny", [f"{key}={value}"]), rffm.Config)
    except rffm.ConfigError as error:
        assert key.split(".")[0] in str(error)
