"""Places in a script's code and in its training, as plain data. This imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Site = list[str]  # a called module's type and mode, then the calling lines from the innermost out


@dataclass(frozen=True)
class Line:
    function: str
    number: int
    visit: int  # 1 the first time that it runs after the save or the load


@dataclass(frozen=True)
class Block:
    function: str
    first: int
    last: int


@dataclass(frozen=True)
class SavePoint:
    update: int  # the last one before the save
    passes: int  # training forward passes between that update and the save
    within_update: bool = False  # the save came after that update's forward pass, before its step
    trigger: str | None = None  # for a save in the background: the call that starts one


@dataclass(frozen=True)
class Save:
    point: SavePoint
    files: list[Path]
    location: str | None  # the user's line that wrote the first of them, such as "train.py:88"
    block: Block | None = None  # the lines that save


@dataclass(frozen=True)
class Load:
    files: list[Path]
    location: str | None
    targets: dict[int, tuple[Any, str | None]]  # by id: each object that was loaded, and the line
