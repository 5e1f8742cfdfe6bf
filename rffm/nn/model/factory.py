from rffm.errors import ArgumentError
from rffm.nn.model.base import Model
from rffm.nn.model.cldnn import CLDNN
from rffm.nn.model.cnn import CNN

ARCHITECTURES: dict[str, type[Model]] = {"CNN": CNN, "CLDNN": CLDNN}


def build_model(model_name: str, input_samples: int, n_classes: int) -> Model:
    """A new model of the architecture with this name, in any case."""
    if (architecture := ARCHITECTURES.get(str(model_name).upper())) is None:
        raise ArgumentError(f"unknown model {model_name!r}: choose {' or '.join(ARCHITECTURES)}")
    if n_classes == 1:
        raise ArgumentError("a classifier needs at least 2 classes, and n_classes is 1")
    return architecture(input_samples, n_classes)
