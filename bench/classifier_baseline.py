"""What a user would write instead of the classifiers: the same layers under the same names, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CNN(nn.Module):
    def __init__(self, samples: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.n1 = nn.Conv2d(1, 256, (1, 7), padding=(0, 3), bias=False), nn.BatchNorm2d(256)
        self.conv2, self.n2 = nn.Conv2d(256, 80, (2, 7), padding=(0, 3)), nn.BatchNorm2d(80)
        self.dense1, self.n3 = nn.Linear(80 * samples, 256), nn.BatchNorm1d(256)
        self.dense2 = nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x / x.square().sum(2, keepdim=True).mean(3, keepdim=True).sqrt()
        x = self.n1(self.conv1(x).relu_())
        x = self.n2(self.conv2(x).relu_())
        return self.dense2(self.n3(self.dense1(x.flatten(1)).relu_()))


class CLDNN(nn.Module):
    def __init__(self, samples: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 50, (1, 7), padding=(0, 3), bias=False), nn.BatchNorm2d(50)
        self.conv2, self.bn2 = nn.Conv2d(50, 50, (1, 7), padding=(0, 3)), nn.BatchNorm2d(50)
        self.conv3, self.bn3 = nn.Conv2d(50, 50, (1, 7), padding=(0, 3)), nn.BatchNorm2d(50)
        self.gru = nn.GRU(200, classes, batch_first=True)
        self.dense1, self.bn4 = nn.Linear(samples * classes, 256), nn.BatchNorm1d(256)
        self.dense2 = nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.bn1(self.conv1(x).relu_())
        x = self.bn2(self.conv2(skip).relu_())
        x = self.bn3(self.conv3(x).relu_())
        x, _ = self.gru(torch.cat([skip, x], 1).transpose(1, 3).flatten(2))
        return self.dense2(self.bn4(self.dense1(x.flatten(1)).relu_()))


BASELINES = {"CNN": CNN, "CLDNN": CLDNN}


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor, batch: int) -> None:
    model.train()
    for rows in torch.randperm(len(x)).split(batch):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor, batch: int) -> float:
    model.eval()
    return float((torch.cat([model(part) for part in x.split(batch)]).argmax(1) == y).float().mean())
