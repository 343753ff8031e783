"""Distances between predictions, row by row, in float64. The last axis holds the classes."""

from collections.abc import Callable

import torch
from torch import Tensor

OUTPUTS = ("logits", "probabilities", "values")


def as_response(outputs: Tensor, kind: str) -> Tensor:
    """What distances compare: class probabilities, or the values themselves."""
    if kind == "values":
        return outputs.double()
    if outputs.shape[-1] == 1:  # a single output is a Bernoulli distribution
        one = outputs.double()
        pair = (torch.sigmoid(-one), torch.sigmoid(one)) if kind == "logits" else (1 - one, one)
        return torch.cat(pair, dim=-1)
    response = _double_copy(outputs)
    if kind == "logits":
        response.sub_(response.amax(-1, keepdim=True)).exp_()
    return response.div_(response.sum(-1, keepdim=True))


def _double_copy(outputs: Tensor) -> Tensor:
    """With few classes, rows go side by side in memory, so that sums over classes vectorise."""
    if outputs.ndim < 2 or outputs.shape[-1] > 32:
        return outputs.to(torch.float64, copy=True)
    return outputs.mT.to(torch.float64, copy=True, memory_format=torch.contiguous_format).mT


def tv(p: Tensor, q: Tensor) -> Tensor:
    """Total variation, ½ Σ |p − q|."""
    return (p - q).abs_().sum(-1).mul_(0.5)


def js(p: Tensor, q: Tensor) -> Tensor:
    """Jensen–Shannon divergence in nats.

    With d = |p − q| / (p + q) it is ¼ Σ (p + q)·((1 + d) ln(1 + d) + (1 − d) ln(1 − d)), which
    keeps its digits for near-equal rows, where the usual two KL terms cancel.
    """
    total = p + q
    d = (p - q).abs_().div_(total + 1e-300).clamp_(max=1 - 2**-53)
    up, down = d.log1p(), d.neg().log1p_()
    terms = (up - down).mul_(d).add_(up).add_(down)
    return terms.mul_(total).sum(-1).mul_(0.25).clamp_(min=0)


def hellinger(p: Tensor, q: Tensor) -> Tensor:
    """‖√p − √q‖₂ / √2."""
    return p.sqrt().sub_(q.sqrt()).square_().sum(-1).mul_(0.5).sqrt_()


def rms(x: Tensor, y: Tensor) -> Tensor:
    """Root mean square difference. It is no divergence, so its growth certifies nothing."""
    return (x - y).square_().mean(-1).sqrt_()


METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "tv": tv,
    "js": js,
    "hellinger": hellinger,
    "rms": rms,
}
