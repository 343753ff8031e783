"""Find out from the training loss whether a model's outputs are logits, if the user did not say."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainmem.learner.batches import default_loss, default_predict, private_copy
from trainmem.learner.learner import Learner
from trainmem.learner.probe import check_shape, is_normalised, unmasked

# A loss over classes takes logits or log-probabilities, which softmax reads alike.
_CLASS_LOSSES = {"cross_entropy", "nll_loss", "ctc_loss", "kl_div"}
_OVER_CLASSES = _CLASS_LOSSES | {"log_softmax", "softmax", "logsumexp"}
_BINARY_LOSSES = {"binary_cross_entropy_with_logits", "soft_margin_loss"}
_BINARY = _BINARY_LOSSES | {"sigmoid", "log_sigmoid", "softplus", "expit"}
_SAMPLE = 2**16  # values that are compared of two tensors

_AS_VALUES = (
    "The loss does not use the outputs as the logits of one distribution, so they are compared as "
    "plain values, by rms; pass the Learner outputs='values', 'logits' or 'probabilities' to say "
    "what they are."
)
_UNCONFIRMED = (
    "The outputs are read as logits, which the loss does not confirm. If they are a regression's "
    "values or embeddings, these figures mean little: pass the Learner outputs='values'. "
    "Otherwise pass outputs='logits'."
)


class Kind(NamedTuple):
    name: str
    caution: str = ""


class _Call(NamedTuple):
    function: str
    shape: torch.Size
    given: Tensor
    returned: Tensor


class _Calls(TorchFunctionMode):
    """Notes the calls of functions that take logits."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        returned = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").removeprefix("special_")
        if name in _OVER_CLASSES or name in _BINARY:
            given = args[0] if args else kwargs.get("input")
            if isinstance(given, Tensor) and isinstance(returned, Tensor):
                self.calls.append(_Call(name, given.shape, _sample(given), _sample(returned)))
        return returned


def _sample(tensor: Tensor) -> Tensor:
    return (
        tensor.detach().flatten()[:_SAMPLE].to("cpu", torch.float32, copy=True).nan_to_num(0, 0, 0)
    )


def kind_of_outputs(learner: Learner, batches: Sequence[Any], metrics: Sequence[str]) -> Kind:
    """Judged on the first of `batches` that can be trained on. The caller restores the state."""
    if learner.declares_outputs or learner.outputs != "logits":
        return Kind(learner.outputs)
    stock = (learner.loss, learner.predict, learner.step) == (default_loss, default_predict, None)
    if stock and isinstance(batches[0], tuple | list):
        return Kind("logits")
    verdict = None
    for batch in batches:
        try:
            verdict = _uses_logits(learner, batch)
            break
        except Exception:  # a probe batch may lack labels; a real mistake shows in the first step
            continue
    if verdict:
        return Kind("logits")
    if verdict is None or set(metrics) - {"rms"}:
        return Kind("logits", _UNCONFIRMED)
    return Kind("values", _AS_VALUES)


def _uses_logits(learner: Learner, batch: Any) -> bool | None:
    """None where the loss shows nothing, as when it reads the weights and not the outputs."""
    outputs = unmasked(learner.predict(learner.model, private_copy(batch, learner.device))).clone()
    check_shape(outputs, batch, "logits")  # ambiguous shapes are refused, not guessed at
    if outputs.ndim and outputs.shape[-1] > 1 and is_normalised(outputs):
        return None  # the probe's own check refuses probabilities that were not declared
    in_model, ran = set(map(id, learner.model.modules())), []
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or a compiled model would be compiled once more
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(
            nn.modules.module.register_module_forward_pre_hook(
                lambda m, _: ran.append(id(m) in in_model)
            )
        )
        stack.enter_context(torch.set_grad_enabled(learner.step is not None))
        watched = stack.enter_context(_Calls())
        (learner.step or learner.loss)(learner.model, private_copy(batch, learner.device))
    verdicts = {_takes_outputs(call, outputs) for call in watched.calls}
    return True if True in verdicts else None if None in verdicts or not any(ran) else False


def _takes_outputs(call: _Call, outputs: Tensor) -> bool | None:
    """Whether the call reads the outputs as logits; None if it may."""
    width, sample = outputs.shape[-1] if outputs.ndim > 1 else 1, _sample(outputs)
    if call.function not in (_BINARY if width == 1 else _OVER_CLASSES):
        return False  # also a sigmoid of each of several labels, which make no one distribution
    is_loss = call.function in _CLASS_LOSSES | _BINARY_LOSSES
    if not is_loss and call.returned.shape == sample.shape and call.returned.allclose(sample):
        return call.function == "log_softmax"  # the model's own last layer
    comparable = call.shape.numel() == outputs.numel()
    if comparable and abs(torch.cosine_similarity(call.given, sample, dim=0, eps=1e-30)) > 0.999:
        return True
    if width > 1 and width not in (*call.shape[-1:], *call.shape[1:2]):
        return False
    # Shifted or masked logits differ from the outputs, and so do an average's. A square matrix
    # may be that of the similarities between embeddings.
    square = len(call.shape) == 2 and call.shape[0] == call.shape[1]
    if width == 1:
        return None if is_loss else False
    return (is_loss and not square) or None
