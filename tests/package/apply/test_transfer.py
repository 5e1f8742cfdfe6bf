"""What pretraining gives with few labels or none."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import rffm
from rffm.apply import assess, finetune
from rffm.apply.clusters import clusters_and_novelty, directions
from rffm.cli import app
from rffm.pretrain import pretrain
from rffm.signals.devices import as_cu8, capture
from tests.package.apply.signals import write_classes
from tests.support import toy_config


@pytest.fixture(scope="module")
def contrastive(tmp_path_factory):
    config = toy_config("auto", "mini-contrastive", data__patches=16, train__steps=1, data__validation_share=0)
    return pretrain(config, tmp_path_factory.mktemp("contrastive"), quiet=True).checkpoint


def test_a_frozen_head_takes_no_step_and_fine_tuning_starts_from_it(contrastive, labelled, tmp_path):
    probe = finetune(contrastive, labelled, overrides=["model.freeze=true"], quiet=True)
    assert_close(probe.front.model.state_dict(), rffm.load_pretrained(contrastive).state_dict(), rtol=0, atol=0)
    assert probe.card.training["steps"] == 0
    assert assess(probe, write_classes(tmp_path, np.random.default_rng(1), files=3)).accuracy > 0.9
    barely = ["train.steps=2", "optimizer.learning_rate=1e-9"]
    assert_close(finetune(contrastive, labelled, overrides=barely, quiet=True).state_dict(), probe.state_dict())

    random = finetune(contrastive, labelled, overrides=[*barely, "model.pretrained=false", "seed=1"], quiet=True)
    assert not torch.allclose(*(x.front.model.patch_projection.weight for x in (random, probe)), atol=0.01)


@pytest.mark.parametrize("sizes", [[1], [40], [30, 10], [2100, 9, 5, 1]], ids=str)
def test_clusters_are_found_in_any_number_and_a_lone_point_is_novel(sizes):
    random, truth = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    nuisance = np.r_[10, np.ones(15)]  # a direction in which even one transmission's windows vary
    embeddings = 30 * np.eye(16)[1 + truth] + random.normal(size=(len(truth), 16)) * nuisance / 4
    clusters, novelty = clusters_and_novelty(directions(embeddings, np.diag(nuisance**2)))
    assert clusters.tolist() == truth.tolist()
    assert sizes[-1] > 1 or novelty.argmax() == len(truth) - 1


def test_embed_groups_the_transmissions_of_a_capture_and_finds_the_nearest(contrastive, tmp_path):
    names = 3 * ["doorbell", "tyre"]
    samples, sent = capture(names, 250e3, np.random.default_rng(0))
    as_cu8(samples).tofile(path := tmp_path / "scene_250k.cu8")
    np.random.default_rng(0).normal(128, 9, 1 << 16).astype("u1").tofile(noise := tmp_path / "noise_250k.cu8")

    def embed(out, *arguments):
        command = ["embed", contrastive, *arguments, "--window=1024", "--hop=100000", "--out", tmp_path / out]
        CliRunner().invoke(app, [*map(str, command)], catch_exceptions=False)
        return pd.read_csv(tmp_path / out / "transmissions.csv"), np.load(tmp_path / out / "transmissions.npy")

    table, embeddings = embed("both", tmp_path, "--nearest", path, "--at", sent[1].start + 100)
    assert table["offset"].tolist() == pytest.approx([x.start for x in sent], abs=300)
    assert len(embeddings) == len(names)
    assert table["cluster"].tolist() == [0, 1] * 3 or table["cluster"].tolist() == [1, 0] * 3
    assert (table["distance"][1], sorted(table.nsmallest(3, "distance").index)) == (0, [1, 3, 5])
    assert [*map(len, embed("none", noise))] == [0, 0]
    with pytest.raises(rffm.RffmError, match="no transmission was found there at sample 5"):
        embed("silence", path, "--nearest", path, "--at", 5)
