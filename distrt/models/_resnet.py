"""Residual networks, with the parameter names of torchvision and timm."""

from __future__ import annotations

from collections.abc import Sequence

from distrt import nn
from distrt._core.tensor import Tensor

#: How many times wider a block's output is than its middle.
_EXPANSION = 4


class Bottleneck(nn.Module):
    """Narrows to `width` channels, convolves, widens again, and adds its input."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        out_channels = width * _EXPANSION
        self.conv1 = nn.Conv2d(in_channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, out_channels, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(out_channels)
        self.relu = nn.ReLU()
        self.downsample: nn.Module | None = None
        if stride != 1 or in_channels != out_channels:
            self.downsample = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False),
                nn.BatchNorm2d(out_channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        return self.relu(out + (x if self.downsample is None else self.downsample(x)))


def _stage(in_channels: int, width: int, depth: int, stride: int) -> nn.Sequential:
    first = Bottleneck(in_channels, width, stride)
    return nn.Sequential(
        first, *(Bottleneck(width * _EXPANSION, width, 1) for _ in range(1, depth))
    )


class ResNet(nn.Module):
    """Four stages of `depths` bottleneck blocks. `width` doubles from each to the next."""

    def __init__(self, depths: Sequence[int], num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(width, width, depths[0], stride=1)
        self.layer2 = _stage(width * _EXPANSION, 2 * width, depths[1], stride=2)
        self.layer3 = _stage(2 * width * _EXPANSION, 4 * width, depths[2], stride=2)
        self.layer4 = _stage(4 * width * _EXPANSION, 8 * width, depths[3], stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(8 * width * _EXPANSION, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def resnet50(num_classes: int = 1000) -> ResNet:
    """An untrained ResNet-50, which maps (batch, 3, height, width) to (batch, num_classes).

    Its `load_state_dict` takes the weights of torchvision's or timm's ResNet-50.

    >>> flow.models.resnet50(num_classes=10)(flow.ones(2, 3, 32, 32)).shape
    distrt.Size([2, 10])
    """
    return ResNet((3, 4, 6, 3), num_classes)
