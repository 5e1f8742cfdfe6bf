"""Classes that a toy model tells apart in a few steps, at any gain and carrier."""

import numpy as np

WINDOW, QUICK = 64, ["train.steps=60", "optimizer.learning_rate=5e-3"]
SHAPES = {
    "=hiss": lambda t, generator: generator.standard_normal((len(t), 2)) @ [1, 1j],
    "pulses": lambda t, generator: t % 8 < 4,
    "tone": lambda t, generator: np.ones(len(t)),
}


def signal(name, samples, generator, carrier=None):
    t = np.arange(samples)
    x = SHAPES[name](t, generator) + 0.05 * SHAPES["=hiss"](t, generator)
    carrier = generator.random() if carrier is None else carrier
    return (x * np.exp(2j * np.pi * carrier * t) * 10 ** generator.uniform(-4, 4)).astype(np.complex64)


def write(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples.tofile(path)
    return path


def write_classes(folder, generator, names=SHAPES, files=10, rate="250k"):
    for name in names:
        for number in range(files):
            write(folder / name / f"g{number}_433M_{rate}.cf32", signal(name, 4 * WINDOW, generator))
    return folder
