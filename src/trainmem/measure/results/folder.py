"""The run folder: manifest.json, measurements.parquet, summary.csv and report.html."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from trainmem.errors import InputError
from trainmem.files import check_writable, to_json, write_atomically
from trainmem.report.page import check_page, is_page

FORMAT, VERSION = "trainmem-run", 1
MANIFEST, SUMMARY, REPORT = "manifest.json", "summary.csv", "report.html"
MEASUREMENTS, DIAGNOSTICS = "measurements.parquet", "diagnostics.parquet"
JOURNAL = "parts/journal.json"  # present where the run can be continued
JOURNAL_FORMAT, JOURNAL_VERSION = "trainmem-journal", 1
PARTS = "seed-*-from-*.parquet"


def write_data(
    folder: Path, manifest: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]
) -> None:
    """The manifest goes last and holds each table's hash, so a torn save cannot pass as whole."""
    hashes = {}
    if (folder / MANIFEST).exists():
        listed = read_versioned(folder / MANIFEST, FORMAT, VERSION).get("tables", {})
        check_free(folder, [name for name in tables if name not in {MEASUREMENTS, *listed}])
    elif not is_page(folder / REPORT):  # someone may have put these here while the run went on
        check_free(folder, (SUMMARY, REPORT))
    for name, table in tables.items():
        content = table.to_parquet(index=False)
        hashes[name] = hashlib.sha256(content).hexdigest()
        write_atomically(folder / name, content)
    header = {"format": FORMAT, "format_version": VERSION}
    write_atomically(folder / MANIFEST, to_json({**header, **manifest, "tables": hashes}))


def read_data(folder: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    if not (folder / MANIFEST).is_file():
        if (folder / JOURNAL).is_file():
            raise InputError(f"The run in {folder} is unfinished; run the same command again.")
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    manifest, tables = read_versioned(folder / MANIFEST, FORMAT, VERSION), {}
    for name, expected in manifest.pop("tables", {MEASUREMENTS: None}).items():
        file = folder / Path(name).name
        content = file.read_bytes() if file.is_file() else b""
        if hashlib.sha256(content).hexdigest() != expected:
            raise InputError(
                f"{file} is missing, truncated or changed since it was saved; restore it, or "
                "run the same command again."
            )
        tables[name] = pd.read_parquet(io.BytesIO(content))
    del manifest["format"], manifest["format_version"]
    return manifest, tables


def read_versioned(file: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is truncated or not JSON ({error}).") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or content.get("format") != kind:
        raise InputError(f"{file} was not written by trainmem as a {kind} file.")
    if version > newest:
        raise InputError(
            f"{file} has format version {version}, and this trainmem reads up to {newest}; "
            "upgrade trainmem."
        )
    return dict(content)


def identity_of(folder: Path) -> dict[str, Any] | None:
    """What the work in the folder was begun with, if there is any to continue."""
    journal = folder / JOURNAL
    if not (journal.is_file() and any(journal.parent.rglob(PARTS))):
        return None
    return dict(read_versioned(journal, JOURNAL_FORMAT, JOURNAL_VERSION)["identity"])


def check_free(
    folder: Path, names: Iterable[str] = (MANIFEST, MEASUREMENTS, DIAGNOSTICS, SUMMARY, REPORT)
) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(
                f"{folder} already holds a {name} that would be lost; use another folder."
            )


def check_usable(folder: Path, *, continues: bool) -> None:
    """Before a long run: can it be written, and does it hold nothing but a run to continue?"""
    check_writable(folder)
    check_page(folder)
    if not continues:
        return check_replaceable(folder)
    if (folder / JOURNAL).exists():
        return None
    if (folder / MANIFEST).exists() and read_data(folder)[1][MEASUREMENTS].empty:
        for name in (MANIFEST, MEASUREMENTS, SUMMARY, REPORT):  # it says that nothing was measured
            (folder / name).unlink(missing_ok=True)
    return check_free(folder)


def check_replaceable(folder: Path) -> None:
    """A saved result may be saved over. Other people's files, and a run's journal, may not."""
    if (folder / JOURNAL).exists():
        raise InputError(f"{folder} belongs to a run that can be continued; use another folder.")
    if (folder / MANIFEST).exists():
        read_versioned(folder / MANIFEST, FORMAT, VERSION)
    else:
        check_free(folder)
