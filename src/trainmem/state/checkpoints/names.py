"""The names of a model's weights, without what wrappers add to them."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile

from torch import Tensor, nn

# torch.compile, DataParallel and DDP, FSDP, and activation checkpointing.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_PEFT = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")  # the live name of its adapter


def plain_name(name: str) -> str:
    return _PEFT.sub("", _WRAPPERS.sub("", name))


def match_names(
    wanted: Iterable[str], offered: Iterable[str], plain: Callable[[str], str] = plain_name
) -> dict[str, str]:
    """Their name for each of ours: the same one, or else the only one with the same plain form."""
    wanted, offered = dict.fromkeys(wanted), dict.fromkeys(offered)
    matched = {name: name for name in wanted if name in offered}
    forms: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((wanted, offered)):
        for name in names:
            if name not in matched:
                forms[plain(name)][side].append(name)
    return matched | {a[0]: b[0] for a, b in forms.values() if len(a) == len(b) == 1}


def common_prefix(names: Iterable[str]) -> str:
    """The leading parts that all of these dotted names share, such as an outer key."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{same[0]}." for same in takewhile(lambda at: len(set(at)) == 1, levels))


def exported_names(model: nn.Module) -> dict[str, str]:
    """The name of each weight in the files of `save_pretrained`, which renames some models'."""
    library = sys.modules.get("transformers.core_model_loading")
    if library is None or not hasattr(model, "save_pretrained") or hasattr(model, "peft_config"):
        return {}
    shapes = {n: t.to("meta") for n, t in model.state_dict().items() if isinstance(t, Tensor)}
    live = {id(tensor): name for name, tensor in shapes.items()}
    exported = library.revert_weight_conversion(model, dict(shapes))
    return {live[id(tensor)]: name for name, tensor in exported.items() if id(tensor) in live}
