"""Residual networks, with the parameter names of torchvision and timm."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from distrt import nn
from distrt._core.tensor import Tensor
from distrt._layout.world import world
from distrt.checkpoint import _hub
from distrt.checkpoint._single_file import load

_WEIGHTS = "model.safetensors"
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


def resnet50(num_classes: int = 1000, *, weights: str | os.PathLike[str] | None = None) -> ResNet:
    """Make a ResNet-50, with the parameter names of torchvision and timm.

    Args:
        num_classes: The number of outputs. If the weights are for another number, the last layer
            stays untrained.
        weights: A safetensors file, a folder with a model.safetensors, or a model on the Hugging
            Face hub such as "timm/resnet50.a1_in1k", which needs the extra `hub`. By default the
            model is untrained.

    Returns:
        A module that maps (batch, 3, height, width) to (batch, num_classes).

    Raises:
        FileNotFoundError: If `weights` cannot be found.
        ValueError: If its keys are not those of a ResNet-50.

    Example:
        >>> flow.models.resnet50(num_classes=10)(flow.ones(2, 3, 32, 32)).shape
        distrt.Size([2, 10])
    """
    path = None if weights is None or world.is_fake else _weight_file(weights)
    model = ResNet((3, 4, 6, 3), num_classes)
    if path is not None:
        _fill(model, path)
    return model


def _weight_file(name: str | os.PathLike[str]) -> Path:
    if _hub.is_hub_name(name) and not os.fspath(name).endswith(".safetensors"):
        path = _hub.download("resnet50", os.fspath(name), _WEIGHTS)
    else:
        path = Path(name).expanduser()
        path = path / _WEIGHTS if path.is_dir() else path
    if path is None or not path.is_file():
        raise FileNotFoundError(
            f"resnet50: {name} is neither a file nor a folder or hub model with a {_WEIGHTS}."
        )
    return path


def _fill(model: ResNet, path: Path) -> None:
    own, saved = model.state_dict(), load(path, map_location="cpu")
    saved = dict(saved) if isinstance(saved, dict) else {}
    head = ("fc.weight", "fc.bias")
    if getattr(saved.get("fc.bias"), "shape", None) != own["fc.bias"].shape:
        saved |= {key: own[key] for key in head}
    saved = {key: own[key] for key in own if key.endswith("num_batches_tracked")} | saved
    if odd := sorted(own.keys() ^ saved.keys()):
        raise ValueError(
            f"resnet50: {path} is not a ResNet-50 with torchvision's keys: it "
            f"{'lacks' if odd[0] in own else 'has'} {odd[0]}, and {len(odd) - 1} more keys differ."
        )
    model.load_state_dict(saved)
