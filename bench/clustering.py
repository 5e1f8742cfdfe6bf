"""How well `rffm embed` groups transmitters without labels: python -m bench.clustering --help."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from scipy.special import comb
from torch import Tensor

from bench.harness import CPU, save
from rffm.apply import Embedder, embed_transmissions, load_embedder
from rffm.checkpoint import open_checkpoint
from rffm.nn.model import Model
from rffm.objectives import build_model


class EnvelopeSpectrum(Model):
    """The baseline, in an embedder's place: the magnitudes of the lowest bins of the envelope's FFT."""

    def __init__(self, input_samples: int) -> None:
        super().__init__(input_samples, 256)

    def forward(self, x: Tensor) -> Tensor:
        envelope = self._expect_examples(x)[:, 0].norm(dim=1)
        return torch.fft.rfft(envelope / envelope.norm(dim=1, keepdim=True)).abs()[:, : self.n_classes]


def adjusted_rand_index(first: pd.Series, second: pd.Series) -> float:
    counts = pd.crosstab(first, second).to_numpy()
    both, rows, columns = (comb(x, 2).sum() for x in (counts, counts.sum(1), counts.sum(0)))
    chance = rows * columns / comb(counts.sum(), 2)
    return float((both - chance) / ((rows + columns) / 2 - chance))


def main(
    captures: Annotated[Path, typer.Argument(help="Captures, each in a folder that is named for its transmitter.")],
    run: str = "mini",
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Cluster every transmission, and score the longest of each capture against its folder."""
    results, pretrained = {}, load_embedder(run)
    embedders = {
        "pretrained": pretrained,
        "random weights": Embedder(build_model(open_checkpoint(run).config), pretrained.input_samples),
        "envelope FFT": EnvelopeSpectrum(pretrained.input_samples),
    }
    for name, embedder in embedders.items():
        table = embed_transmissions(embedder, captures)[1]
        scored = table.loc[table.groupby("file")["samples"].idxmax()]
        folders = scored["file"].map(lambda file: Path(file).parent.name)
        results[name] = {
            "transmissions": len(table),
            "captures": len(scored),
            "types": folders.nunique(),
            "clusters": scored["cluster"].nunique(),
            "adjusted_rand_index": round(adjusted_rand_index(folders, scored["cluster"]), 3),
        }
        print(name, results[name], flush=True)
    save(out, CPU, results)


if __name__ == "__main__":
    typer.run(main)
