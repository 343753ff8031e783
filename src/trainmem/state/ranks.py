"""This process's place in its process group. Asking for it joins no collective."""

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)
