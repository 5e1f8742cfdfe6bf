from rffm.errors import ArgumentError
from rffm.nn.model.base import Model
from rffm.nn.model.cldnn import CLDNN
from rffm.nn.model.cnn import CNN

ARCHITECTURES: dict[str, type[Model]] = {"CNN": CNN, "CLDNN": CLDNN}


def architecture_name(name: str) -> str:
    """Return the key of ARCHITECTURES that is this name in any case."""
    keys = {key.lower(): key for key in ARCHITECTURES}
    if str(name).lower() not in keys:
        raise ArgumentError(f"unknown model {name!r}: choose {' or '.join(ARCHITECTURES)}, or register your own")
    return keys[name.lower()]


def build_model(model_name: str, input_samples: int, n_classes: int) -> Model:
    """Return a new model of the architecture with this name."""
    architecture = ARCHITECTURES[architecture_name(model_name)]
    if n_classes == 1:
        raise ArgumentError("a classifier needs at least 2 classes, and n_classes is 1")
    return architecture(input_samples, n_classes)
