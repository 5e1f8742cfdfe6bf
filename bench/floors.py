"""The least that each command has to do, on data that is ready: python -m bench.floors NAME COUNT."""

import sys
from pathlib import Path

WINDOW = 1000  # samples; no default has that size


def nothing(_: int) -> None:
    """Python's own start."""


def start(_: int) -> None:
    import torch  # noqa: F401


def read(files: int) -> None:
    import numpy as np
    import sigmf

    for path in sorted(Path(f"files-{files}").glob("*.sigmf-meta")):
        np.linalg.norm(sigmf.fromfile(path, skip_checksum=True).read_samples())


def generate(examples: int) -> None:
    import torch

    from rffm import signals

    for seeds in torch.arange(examples).split(256):
        signals.generate(seeds, WINDOW)


def step(steps: int) -> None:
    import torch

    import rffm

    config = rffm.load_config("mini")
    take = rffm.build_step(rffm.build_task(config), config)
    batch = rffm.prepare_batch(torch.randn(32, 1024, dtype=torch.complex64), config.model.patch_size)
    for _ in range(steps):
        take(batch)


def learn(steps: int, path: str = "model.safetensors") -> None:
    import torch

    from rffm.apply import load_classifier

    model, x = load_classifier(path).train(), torch.randn(24, 1, 2, WINDOW)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), torch.arange(24) % 2).backward()
        optimizer.step()


def cldnn(steps: int) -> None:
    learn(steps, "cldnn.safetensors")


def infer(windows: int) -> None:
    import torch

    from rffm.apply import load_classifier

    model, x = load_classifier("model.safetensors"), torch.randn(64, 1, 2, WINDOW)
    for done in range(0, windows, len(x)):
        model.outputs(x[: windows - done])


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
