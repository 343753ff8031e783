"""Distances between predictions, row by row. The last axis holds the classes.

They are worked out in the outputs' own precision, but at least in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

OUTPUTS = ("logits", "probabilities", "values")


def float64_device(device: torch.device) -> torch.device:
    """`device` if it can compute in float64, and else the CPU. MPS cannot, for one."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.ones(1, dtype=torch.float64, device=device).sum()
        except (TypeError, RuntimeError):
            return torch.device("cpu")
    return device


def widened(tensor: Tensor) -> Tensor:
    """In float64, on the CPU if the tensor's own device has none."""
    return (tensor if tensor.is_cpu else tensor.to(float64_device(tensor.device))).double()


def as_response(outputs: Tensor, kind: str) -> Tensor:
    """What distances compare: class probabilities, or the values themselves."""
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    if kind == "values":
        return outputs.to(dtype)
    if outputs.shape[-1] == 1:  # a single output is a Bernoulli distribution
        one = outputs.to(dtype)
        pair = (torch.sigmoid(-one), torch.sigmoid(one)) if kind == "logits" else (1 - one, one)
        return torch.cat(pair, dim=-1)
    if outputs.ndim > 1 and outputs.shape[-1] <= 32:
        outputs = outputs.mT.contiguous().mT  # rows side by side, so sums over classes vectorise
    outputs = outputs.to(dtype)
    if kind == "logits":
        response = (outputs - outputs.amax(-1, keepdim=True)).exp_()
        return response.div_(response.sum(-1, keepdim=True))
    return outputs / outputs.sum(-1, keepdim=True)


def tv(p: Tensor, q: Tensor) -> Tensor:
    """Total variation, ½ Σ |p − q|."""
    return (p - q).abs_().sum(-1).mul_(0.5)


def js(p: Tensor, q: Tensor) -> Tensor:
    """Jensen–Shannon divergence in nats.

    With d = |p − q| / (p + q) it is ¼ Σ (p + q)·((1 + d) ln(1 + d) + (1 − d) ln(1 − d)), or
    ¼ Σ (p + q)·((1 − d) ln(1 − d²) + 2d ln(1 + d)). That keeps its digits for near-equal rows,
    where the usual two KL terms cancel.
    """
    limits = torch.finfo(p.dtype)
    total = (p + q).clamp_(min=limits.tiny)
    d = (p - q).abs_().div_(total)
    lower = (d * d).neg_().clamp_(min=limits.eps - 1).log1p_().mul_(1 - d)
    terms = lower.addcmul_(d, d.log1p(), value=2)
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
