"""Tell a checkpoint's format from its first bytes, whatever its suffix. This imports no torch."""

from pathlib import Path

_MAGIC = {
    b"PK\x03\x04": "zip",  # torch.save and numpy.savez
    b"\x80": "pickle",  # also torch.save's older format
    b"\x93NUMPY": "npy",
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x89HDF": "HDF5",
}
KNOWN = ("torch.save", "safetensors", *_MAGIC.values(), "tar")


def format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(262)
    if head[257:] == b"ustar":
        return "tar"
    if head[5:9] == b"\0\0\0{":  # the length of a JSON header, and its first character
        return "safetensors"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def is_checkpoint(path: str | Path) -> bool:
    """Is this a file that may hold tensors? Logs and pictures start with other bytes."""
    try:
        return Path(path).is_file() and format_of(Path(path)) is not None
    except OSError:
        return False
