from torch import Tensor, nn

from rffm.nn.layers import Flatten, PowerNormalization
from rffm.nn.layers.batch_norm import BatchNorm1d, BatchNorm2d
from rffm.nn.model.base import Model
from rffm.nn.model.stages import convolution_stage, dense_stage


class CNN(Model):
    """Two convolutions and two linear layers, after power normalization.

    It is the VT-CNN2 of O'Shea, Corgan and Clancy (2016), with rfml's sizes and layer names.
    """

    def __init__(self, input_samples: int, n_classes: int) -> None:
        super().__init__(input_samples, n_classes)
        self.preprocess = PowerNormalization()
        self.conv1 = nn.Conv2d(1, 256, (1, 7), padding=(0, 3), bias=False)
        self.a1, self.n1 = nn.ReLU(), BatchNorm2d(256)
        self.conv2, self.a2, self.n2 = nn.Conv2d(256, 80, (2, 7), padding=(0, 3)), nn.ReLU(), BatchNorm2d(80)
        self.flatten = Flatten()
        self.dense1, self.a3, self.n3 = nn.Linear(80 * self.input_samples, 256), nn.ReLU(), BatchNorm1d(256)
        self.dense2 = nn.Linear(256, self.n_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self._expect_examples(x)
        x = self.preprocess(x)
        x = convolution_stage(x, self.conv1, self.a1, self.n1, self.backend)  # (B, 256, 2, T)
        x = convolution_stage(x, self.conv2, self.a2, self.n2, self.backend)  # (B, 80, 1, T)
        x = dense_stage(x, self.flatten, self.dense1, self.a3, self.n3, self.backend)
        return self.dense2(x)

    def _freeze(self) -> None:
        for layer in (self.conv1, self.n1, self.conv2, self.n2):
            layer.requires_grad_(False)
