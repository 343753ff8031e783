"""The built-in models. Each is a function of one input's shape and the number of classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from trainmem.errors import InputError, require

Shape = Sequence[int]


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, classes)
    )


def cnn(shape: Shape, classes: int, widths: Sequence[int] = (32, 64, 128)) -> nn.Module:
    layers: list[nn.Module] = []
    for before, width in zip((3, *widths), widths, strict=False):
        convolution = nn.Conv2d(before, width, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))
    return nn.Sequential(Standardise(shape, smallest=8), *layers, *head)


def resnet18(shape: Shape, classes: int) -> nn.Module:
    net = require("torchvision.models", "vision").resnet18(num_classes=classes)
    net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()  # CIFAR stem
    return nn.Sequential(Standardise(shape), net)


def vgg11(shape: Shape, classes: int) -> nn.Module:
    vgg = require("torchvision.models.vgg", "vision")
    features = vgg.make_layers(vgg.cfgs["A"], batch_norm=True)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))
    return nn.Sequential(Standardise(shape, smallest=32), features, *head)


def mobilenet_v2(shape: Shape, classes: int) -> nn.Module:
    net = require("torchvision.models", "vision").mobilenet_v2(num_classes=classes)
    net.features[0][0].stride = (1, 1)  # or a 32-pixel image would end as one pixel
    return nn.Sequential(Standardise(shape), net)


def vit_b(shape: Shape, classes: int) -> nn.Module:
    sizes = {"num_layers": 12, "num_heads": 12, "hidden_dim": 768, "mlp_dim": 3072}
    models, stem = require("torchvision.models", "vision"), Standardise(shape)
    return nn.Sequential(stem, models.VisionTransformer(shape[-1], 2, num_classes=classes, **sizes))


class Standardise(nn.Module):
    """Centres pixels in [0, 1], and gives grey images three channels."""

    def __init__(self, shape: Shape, smallest: int = 2) -> None:
        if len(shape) != 3 or shape[0] not in (1, 3) or min(shape[1:]) < smallest:
            raise InputError(
                f"This model needs grey or RGB images of at least {smallest} pixels a side, and "
                f"the data's rows have shape {tuple(shape)}; use 'mlp', or a model of your own."
            )
        super().__init__()

    def forward(self, images: Tensor) -> Tensor:
        return ((images - 0.5) / 0.25).expand(-1, 3, -1, -1)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "cnn-narrow": partial(cnn, widths=(16, 32, 64)),
    "resnet18": resnet18,
    "vgg11": vgg11,
    "mobilenet-v2": mobilenet_v2,
    "vit-b": vit_b,
}
