"""ResNet-50 in PyTorch, with torchvision's parameter names: the reference for distrt's."""

from torch import nn


def conv(in_channels, out_channels, size, stride=1):
    layer = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    def __init__(self, channels, width, stride, projects):
        super().__init__()
        self.conv1, self.bn1 = conv(channels, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        shortcut = [conv(channels, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)] * projects
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        out = self.bn1(self.conv1(x)).relu_()
        out = self.bn2(self.conv2(out)).relu_()
        return self.bn3(self.conv3(out)).add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths, num_classes, width=64):
        super().__init__()
        self.conv1, self.bn1 = conv(3, width, 7, 2), nn.BatchNorm2d(width)
        channels = width
        for stage, depth in enumerate(depths):
            blocks = [Block(channels, width, 2 if stage else 1, projects=True)]
            blocks += [Block(4 * width, width, 1, projects=False) for _ in range(1, depth)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            channels, width = 4 * width, 2 * width
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet50(num_classes=1000):
    return ResNet((3, 4, 6, 3), num_classes)
