"""The published augmentations, on batches of (N, C, H, W) images in [0, 1].

Each image gets its own draw. torchvision's transforms draw once for a whole batch, and calling
them image by image would cost more than the training step.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trainmem.errors import InputError

PADDING = 4


def weak(images: Tensor) -> Tensor:
    """A random crop after reflect-padding, and a horizontal flip with probability ½."""
    if images.ndim != 4 or min(images.shape[2:]) <= PADDING:
        raise InputError(
            f"Augmentations need images, not rows of shape {tuple(images.shape[1:])}; use the "
            "'rows' or 'order' regime, and no base augmentation."
        )
    count, _, height, width = images.shape
    padded = functional.pad(images, [PADDING] * 4, mode="reflect").permute(0, 2, 3, 1)
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    picked = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return picked.permute(0, 3, 1, 2)


def color(images: Tensor) -> Tensor:
    """`weak`, then brightness, contrast and saturation jitter of 0.4, then grey with p = 0.2."""
    images = weak(images)
    images = jitter(images, *(0.6 + 0.8 * torch.rand(3, len(images), 1, 1, 1)))
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.2, grey(images), images)


def blur(images: Tensor) -> Tensor:
    """`weak`, then a 3×3 Gaussian with σ uniform in [0.1, 2]."""
    images = weak(images)
    return gaussian(images, 0.1 + 1.9 * torch.rand(len(images), 1, 1, 1))


def jitter(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    images = (images * brightness).clamp(0, 1)
    images = torch.lerp(grey(images).mean((1, 2, 3), keepdim=True), images, contrast).clamp(0, 1)
    return torch.lerp(grey(images), images, saturation).clamp(0, 1)


def grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return (images * torch.tensor([0.2989, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)


def gaussian(images: Tensor, sigma: Tensor) -> Tensor:
    side = torch.exp(-0.5 / sigma**2)
    x = functional.pad(images, [1] * 4, mode="reflect")
    x = x[..., 1:-1] + side * (x[..., :-2] + x[..., 2:])
    x = x[..., 1:-1, :] + side * (x[..., :-2, :] + x[..., 2:, :])
    return x / (1 + 2 * side) ** 2


def none(images: Tensor) -> Tensor:
    return images


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    function.__name__: function for function in (none, weak, color, blur)
}
