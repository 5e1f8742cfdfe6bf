"""The manual's examples run as they stand, and its links lead somewhere."""

import re
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from rffm.cli import app
from rffm.config.loading import _keys
from rffm.config.schema import ClassifierConfig
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_tutorial_and_then_every_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = {}
    for line in "".join(blocks(ROOT / "docs" / "tutorial.md", "sh")).splitlines():
        _, command, *arguments = shlex.split(line)
        result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        outputs[command] = result.stdout
    assert float(re.match(r"accuracy ([\d.]+)%", outputs["evaluate"])[1]) > 85

    (tmp_path / "hackrf").mkdir()
    for name in "captures/a.cu8", "hackrf/b.raw":
        np.random.default_rng(0).normal(128, 20, 10_000).astype("u1").tofile(tmp_path / name)
    for page in PAGES:
        names = {}
        for number, code in enumerate(blocks(page, "python") if page.name != "extending.md" else ()):  # a plug-in
            exec(compile(code, f"{page.name}, example {number + 1}", "exec"), names)
        assert page.name != "monitoring.md" or names["label"] == "doorbell"  # by the ONNX file alone


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_setting_of_a_classifier_is_described():
    text = (ROOT / "docs" / "finetuning.md").read_text()
    assert [key for key in _keys(ClassifierConfig) if key.count(".") == 1 and f"`{key}`" not in text] == []
