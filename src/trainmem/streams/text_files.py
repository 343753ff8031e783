"""A log of text, compressed or not, and its size."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainmem.errors import InputError
from trainmem.streams.roles import MAX_ROWS

MAX_TEXT_BYTES = 8 * 2**30


@dataclass(frozen=True)
class TextFile:
    path: Path
    open: Callable[[], pa.NativeFile]

    def text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open(), encoding="utf-8-sig")

    def survey(self) -> tuple[int, bool]:
        """Count the lines, refusing too many before any is parsed, and look for a quote."""
        lines, size, quoted, last = 0, 0, False, b"\n"
        with self.open() as stream:
            while chunk := stream.read(1 << 20):
                end = b"\n" if b"\n" in chunk else b"\r"
                lines += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(end)))
                size, quoted, last = size + len(chunk), quoted or b'"' in chunk, chunk[-1:]
                if max(size, self.path.stat().st_size) > MAX_TEXT_BYTES:
                    raise InputError(
                        f"{self.path} is over the limit of 8 GiB of text; pass a part."
                    )
                if lines > MAX_ROWS + 1:
                    raise InputError(
                        f"{self.path} has more lines than the limit of {MAX_ROWS:,}; pass a part."
                    )
        return lines + (last not in b"\r\n"), quoted
