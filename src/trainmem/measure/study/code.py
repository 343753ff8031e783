"""The user's own parts, named "file.py:function". Their source travels with each task."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trainmem.errors import InputError, check_choice


class SourceFiles(NamedTuple):
    """A file, and the modules beside it that it imports."""

    folder: str
    main: str
    files: tuple[tuple[str, bytes], ...]


Code = Mapping[str, SourceFiles]  # by the file's name as the study gives it


def is_own(reference: str) -> bool:
    return ".py:" in reference


def own_files(references: Iterable[str]) -> list[str]:
    return sorted({reference.rpartition(":")[0] for reference in references if is_own(reference)})


def gather(references: Iterable[str], folder: Path) -> dict[str, SourceFiles]:
    code = {}
    for name in own_files(references):
        path = (folder / Path(name).expanduser()).resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}; paths are relative to the study file.")
        _imported(path, path.read_bytes())
        files = sorted({path, *_neighbours(path.parent)})
        content = tuple((str(file.relative_to(path.parent)), file.read_bytes()) for file in files)
        code[name] = SourceFiles(str(path.parent), path.name, content)
    return code


def _neighbours(folder: Path) -> list[Path]:
    """Loaded modules that Python found in `folder` itself, not in an environment below it."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    return [
        Path(file)
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not name.startswith("trainmem")
        if Path(file).with_suffix("") == (home := folder.joinpath(*name.split(".")))
        or Path(file).parent == home
    ]


def resolve(
    reference: str, built_in: Mapping[str, Any], kind: str, code: Code
) -> Callable[..., Any]:
    if not is_own(reference):
        check_choice(kind, reference, [*built_in, "file.py:function"])
        return built_in[reference]
    file, _, name = reference.rpartition(":")
    module = _module(code[file])
    check_choice(
        f"function of {file}",
        name,
        [n for n, v in vars(module).items() if callable(v) and n[:2] != "__"],
    )
    return getattr(module, name)


@cache
def _module(source: SourceFiles) -> ModuleType:
    folder = Path(source.folder)
    if not all(
        (folder / n).is_file() and (folder / n).read_bytes() == text for n, text in source.files
    ):
        folder = Path(tempfile.mkdtemp(dir=_scratch().name))  # a worker that shares no disk with us
        for name, text in source.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
    return _imported(folder / source.main, dict(source.files)[source.main])


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trainmem-")


@cache
def _imported(path: Path, text: bytes) -> ModuleType:
    name = f"_study_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(text, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(
            f"{path.name} failed to import: {type(error).__name__}: {error}"
        ) from error
    return module
