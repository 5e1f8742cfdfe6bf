from torch import Tensor, nn

from rffm.nn.layers import Flatten
from rffm.nn.layers.batch_norm import BatchNorm1d, BatchNorm2d
from rffm.nn.model.base import Model
from rffm.nn.model.stages import convolution_stage, dense_stage, recurrent_stage


class CLDNN(Model):
    """Three convolutions with a skip connection, a GRU as wide as the classes, and two linear layers.

    It follows West and O'Shea (2017), with rfml's sizes and layer names. It does not normalize its input, so the logits
    depend on the gain.
    """

    learning_rate = 3e-3

    def __init__(self, input_samples: int, n_classes: int) -> None:
        super().__init__(input_samples, n_classes)
        self.GRU_n_layers, self.GRU_n_directions, self.GRU_hidden_size = 1, 1, self.n_classes
        self.conv1, self.a1, self.bn1 = nn.Conv2d(1, 50, (1, 7), padding=(0, 3), bias=False), nn.ReLU(), BatchNorm2d(50)
        self.conv2, self.a2, self.bn2 = nn.Conv2d(50, 50, (1, 7), padding=(0, 3)), nn.ReLU(), BatchNorm2d(50)
        self.conv3, self.a3, self.bn3 = nn.Conv2d(50, 50, (1, 7), padding=(0, 3)), nn.ReLU(), BatchNorm2d(50)
        self.flatten_preserve_time = Flatten(preserve_time=True)
        self.gru = nn.GRU(200, self.n_classes, batch_first=True)
        self.flatten = Flatten()
        self.dense1 = nn.Linear(self.input_samples * self.n_classes, 256)
        self.a4, self.bn4 = nn.ReLU(), BatchNorm1d(256)
        self.dense2 = nn.Linear(256, self.n_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self._expect_examples(x)
        skip = convolution_stage(x, self.conv1, self.a1, self.bn1, self.backend)  # (B, 50, 2, T)
        x = convolution_stage(skip, self.conv2, self.a2, self.bn2, self.backend)
        x = convolution_stage(x, self.conv3, self.a3, self.bn3, self.backend)
        x = recurrent_stage(skip, x, self.flatten_preserve_time, self.gru, self.backend)  # (B, T, classes)
        x = dense_stage(x, self.flatten, self.dense1, self.a4, self.bn4, self.backend)
        return self.dense2(x)

    def _freeze(self) -> None:
        for layer in (self.conv1, self.bn1, self.conv2, self.bn2, self.conv3, self.bn3, self.gru):
            layer.requires_grad_(False)
