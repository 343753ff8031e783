"""What calls into torch, NumPy and the standard library do, as far as labels go."""

import random
import re
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from trainmem.observe.discovery.access_paths import attributes

# These only show a value to a person.
OUTPUT = re.compile(
    r"print|pprint|log|log_\w+|debug|info|warn|warning|error|exception|add_(scalar|scalars|text|"
    r"histogram|image|images|figure)|set_postfix\w*|set_description\w*|write\w*|flush"
)
# Whether these run decides which checkpoints there are. What is passed to them is saved.
SAVES = re.compile(r"save|save_\w+|savez\w*|dump")
REMOVES = ("remove", "unlink", "rmtree", "rename", "copyfile", "copy2", "symlink", "symlink_to")
GRADIENTS = ("backward", "manual_backward")
ENDS = ("exit", "_exit", "quit")
# On a module, an optimizer, a scheduler or a loader, any other method is taken to change it.
READ_ONLY = re.compile(
    r"eval|train|to|cpu|cuda|float|half|state_dict|parameters|buffers|modules|children|items|keys|"
    r"values|get|compute|is_\w+|get_\w+|named_\w+|getstate|initial_seed|__len__"
)
OF_ANY_MODULE = ("zero_grad", "requires_grad_", "apply")  # these read none of its attributes
COPIES = ("vars", "asdict", "astuple", "replace", "copy", "deepcopy", "dumps")
ADDS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "push")
EMPTIES = ("clear", "reset", "zero_")
OVERWRITES = ("load_state_dict", "copy_", "fill_")
SEEDS = re.compile(r"seed|manual_seed\w*|set_state|setstate|set_rng_state\w*")
# The result holds the very objects that the argument holds.
COLLECTIONS = ("list", "tuple", "iter", "reversed", "sorted", "tqdm", "cycle", "islice", "chain")
_TORCH_DRAWS = re.compile(
    r"rand\w*|normal_?|uniform_|bernoulli_?|multinomial|poisson|exponential_|r?sample|dropout\w*|"
    r"gumbel_softmax|(kaiming|xavier|trunc|orthogonal)_\w*|reset_parameters|get_rng_state\w*"
)
MAKES_A_GENERATOR = ("default_rng", "RandomState", "Generator", "Random", "SystemRandom")


def global_generator(owner: Any, name: str) -> Any:
    """The one that this function of a module, or this method of a tensor, draws from or seeds."""
    if owner is random or owner is np.random:
        return None if name[:1].isupper() else owner  # a class, such as Philox, draws nothing
    in_torch = not isinstance(owner, ModuleType) or owner.__name__.startswith("torch")
    seeds = isinstance(owner, ModuleType) and SEEDS.fullmatch(name)
    return torch.default_generator if in_torch and (seeds or _TORCH_DRAWS.fullmatch(name)) else None


def loader_parts(loader: DataLoader[Any]) -> list[Any]:
    stored = attributes(loader)
    sampler = stored.get("sampler")
    return [stored.get("dataset"), sampler, stored.get("batch_sampler"), stored.get("collate_fn")]


def shuffling_generator(loader: DataLoader[Any]) -> Any:
    """The generator that decides on the order of its next epoch, if any."""
    sampler = attributes(loader).get("sampler")
    in_order = issubclass(type(sampler), SequentialSampler | DistributedSampler)
    if in_order or "generator" not in attributes(sampler):
        return None
    return attributes(sampler)["generator"] or torch.default_generator
