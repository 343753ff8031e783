"""Data for a study, held as arrays so that it can be hashed and sent to any worker."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from trainmem.errors import InputError, require
from trainmem.histories.sampling import ByteImages

BUILT_IN = ("digits", "cifar100", "imagenette", "fashion-mnist")
SIDE = 32  # pixels, for images that come as files
MAX_BYTES = 4 * 2**30
_KEYS = ("x_train", "y_train", "x_test", "y_test")
Examples = TensorDataset | ByteImages


class Data(NamedTuple):
    """Images are (N, C, H, W). Bytes stand for values in [0, 1]. Labels count from 0."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @property
    def classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1

    def cut(self, train_rows: int | None, test_rows: int) -> "Data":
        """Fixed random rows, since files are often sorted by class."""
        rng = np.random.default_rng(0)
        train = np.sort(rng.permutation(len(self.x_train))[:train_rows])
        test = np.random.default_rng(1).permutation(len(self.x_test))[:test_rows]
        return Data(self.x_train[train], self.y_train[train], self.x_test[test], self.y_test[test])

    def datasets(self) -> tuple[Examples, Examples]:
        return _dataset(self.x_train, self.y_train), _dataset(self.x_test, self.y_test)


def _dataset(x: np.ndarray, y: np.ndarray) -> Examples:
    if x.dtype == np.uint8:  # shared with the array, since rows are copied as they are taken
        return ByteImages(torch.from_numpy(np.require(x, requirements="W")), torch.tensor(y))
    inputs = torch.tensor(x)
    return TensorDataset(inputs.float() if inputs.is_floating_point() else inputs, torch.tensor(y))


def built_in(name: str, root: Path) -> Data:
    if name == "digits":
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")  # see digits.md
        x, y = rows[:, :-1], rows[:, -1].astype(int)
        return _held_out((x / 16).reshape(-1, 1, 8, 8).astype(np.float32), y, 500)
    sets = require("torchvision.datasets", "vision")
    try:
        if name == "imagenette":
            return from_datasets(
                *(
                    sets.Imagenette(root, split, "160px", True, _pixels)
                    for split in ("train", "val")
                )
            )
        kind = sets.CIFAR100 if name == "cifar100" else sets.FashionMNIST
        train, test = (kind(root, train=train, download=True) for train in (True, False))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {name} into {root} ({str(error).splitlines()[0]}); put "
            "torchvision's files there, or give an .npz file or an image folder as the data."
        ) from error
    x_train, x_test = (_channels_first(np.asarray(part.data)) for part in (train, test))
    if name == "fashion-mnist":  # 28 pixels a side
        x_train, x_test = (np.pad(x, ((0, 0), (0, 0), (2, 2), (2, 2))) for x in (x_train, x_test))
    return checked(x_train, np.asarray(train.targets), x_test, np.asarray(test.targets))


def from_path(path: Path) -> Data:
    return _from_folder(path) if path.is_dir() else _from_npz(path)


def _from_npz(path: Path) -> Data:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            names = {name.lower(): name for name in stored.files}
            if missing := [key for key in _KEYS if key not in names]:
                raise InputError(f"it has no {missing[0]}, only {', '.join(stored.files)}")
            x_train, y_train, x_test, y_test = (stored[names[key]] for key in _KEYS)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read {path} ({str(error).rstrip('.')}); it must be an .npz file with the "
            f"plain arrays {', '.join(_KEYS)}."
        ) from error
    return checked(_channels_first(x_train), y_train, _channels_first(x_test), y_test)


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[1] not in (1, 3) and x.shape[3] in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    if x.dtype.kind not in "fiub":
        raise InputError(f"The inputs must be numbers, not {x.dtype}.")
    if x.ndim == 4 and x.size and (x.min() < 0 or x.max() > 1) and x.dtype != np.uint8:
        # Augmentations clamp to [0, 1], which would silently ruin images on another scale.
        if not np.array_equal(x, np.clip(x, 0, 255).round()):
            raise InputError("Images must be whole numbers from 0 to 255, or lie in [0, 1].")
        return x.astype(np.uint8)
    if x.dtype == np.uint8:
        return x
    _check_size(4 * x.size)
    return x.astype(np.float32, copy=False)


def _from_folder(folder: Path) -> Data:
    """A folder for each class, either directly or under train/ and test/ or val/."""
    inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    held_out = [inside[name] for name in ("test", "val", "valid", "validation") if name in inside]
    if "train" in inside and held_out:
        return checked(*_images(inside["train"]), *_images(held_out[0]))
    x, y = _images(inside.get("train", folder))
    return _held_out(x, y, len(x) // 5)


def _images(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    sets = require("torchvision.datasets", "vision")

    def visible(file: str) -> bool:
        hidden = any(
            part.startswith((".", "__MACOSX")) for part in Path(file).relative_to(folder).parts
        )
        return not hidden and file.lower().endswith(sets.folder.IMG_EXTENSIONS)

    try:
        images = sets.ImageFolder(folder, _pixels, is_valid_file=visible, allow_empty=True)
        x, y = _arrays(images)
    except OSError as error:
        raise InputError(
            f"Cannot read the images in {folder}, a folder for each class: {error}"
        ) from error
    return x, np.array(images.classes)[y]


def _pixels(image: Any) -> np.ndarray:
    fitted = require("PIL.ImageOps", "vision").fit(image, (SIDE, SIDE))
    return np.asarray(fitted).transpose(2, 0, 1)


def from_datasets(train: Any, test: Any) -> Data:
    return checked(*_arrays(train), *_arrays(test))


def _arrays(dataset: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    if not len(dataset) or not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
        raise InputError("A study's data sets must have (x, y) rows, and at least one.")
    _check_size(np.asarray(dataset[0][0]).nbytes * len(dataset))
    x, y = zip(*(dataset[row] for row in range(len(dataset))), strict=True)
    if len({np.shape(row) for row in x}) > 1:
        raise InputError("All rows of a study's data must have one shape.")
    return np.stack([np.asarray(row) for row in x]), np.array([np.asarray(label) for label in y])


def _held_out(x: np.ndarray, y: np.ndarray, count: int) -> Data:
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [count])
    return checked(x[train], y[train], x[test], y[test])


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"A study holds its data in memory, at most {MAX_BYTES >> 30} GB; use fewer rows."
        )


def checked(
    x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> Data:
    for part, x, y in (("training", x_train, y_train), ("test", x_test, y_test)):
        if not len(x) or y.size != len(x):
            raise InputError(
                f"The {part} data has {len(x)} rows and {y.size} labels; give one class a row."
            )
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            row = np.isfinite(x).reshape(len(x), -1).all(1).argmin()
            raise InputError(
                f"Row {row} of the {part} inputs holds NaN or infinity; fill or drop it."
            )
        if y.dtype.kind == "f" and (y % 1 != 0).any():
            raise InputError(
                f"The {part} labels are not whole numbers or names; a study classifies."
            )
    if x_train.shape[1:] != x_test.shape[1:] or x_train.dtype != x_test.dtype:
        raise InputError("The training and test inputs differ in shape or in type.")
    _, labels = np.unique(np.concatenate([y_train.ravel(), y_test.ravel()]), return_inverse=True)
    return Data(x_train, labels[: len(x_train)], x_test, labels[len(x_train) :])
