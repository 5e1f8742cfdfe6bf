"""A classifier that trains in no time."""

from torch import nn

from rffm.nn.model import Model


class Linear(Model):
    """With PyTorch's own BatchNorm, as a user's model would have."""

    def __init__(self, input_samples, n_classes):
        super().__init__(input_samples, n_classes)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(2 * input_samples, n_classes), nn.BatchNorm1d(n_classes))

    def forward(self, x):
        return self.layers(x)
