"""Makes seeded random calls on files in its working folder, and prints what it sees. No torch."""

import glob
import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
from os import replace
from pathlib import Path

draw = random.Random(int(sys.argv[1]))
NAMES = ("a", "b", "c-1", "d-2")


def place():
    path = Path(draw.choice([".", "kept", "early"]), *draw.choices(NAMES, k=draw.choice([1, 1, 2])))
    return draw.choice([path, str(path), path.absolute()])


def write(mode):
    with open(place(), mode) as file:  # noqa: PTH123
        file.write(str(draw.random()))


def write_a_draft():
    with tempfile.NamedTemporaryFile("w", dir=draw.choice([None, "kept"])) as draft:
        draft.write("draft")
        draft.flush()
        shutil.copystat(draft.name, shutil.copyfile(draft.name, place()))


def archive():
    with tarfile.open("kept/all.tar", "w") as file:
        file.add("early")
        return sorted(file.getnames())


def go_inside():
    home = Path.cwd()
    os.chdir(place())
    try:
        Path("b").write_text("from inside")
        return sorted(path.name for path in Path().iterdir())
    finally:
        os.chdir(home)


CALLS = [
    lambda: write("w"),
    lambda: write("a"),
    lambda: write("x"),
    lambda: write("r+"),
    write_a_draft,
    archive,
    go_inside,
    lambda: Path(place()).mkdir(parents=True, exist_ok=True),
    lambda: Path(place()).mkdir(),
    lambda: Path(place()).touch(),
    lambda: Path(place()).read_text(),
    lambda: Path(place()).unlink(),
    lambda: Path(place()).rmdir(),
    lambda: os.truncate(place(), 3),
    lambda: replace(place(), place()),  # noqa: PTH105
    lambda: Path(place()).symlink_to(draw.choice([draw.choice(NAMES), Path(place()).absolute()])),
    lambda: shutil.rmtree(place()),
    lambda: shutil.copyfile("kept/precious", place()) and None,
    lambda: sorted(glob.glob("*/*-[0-9]")),  # noqa: PTH207
    lambda: sorted(map(str, Path("kept").glob("*"))),
]


def everything():
    files = (Path(folder, name) for folder, _, names in os.walk(".") for name in names)
    return {str(f): f.read_text() for f in files if f.is_file() and f.suffix != ".tar"}


Path("early").mkdir()
Path("early/a").write_text("before training")
with Path("kept/log").open("a") as log:
    if plan := os.environ.get("TRAINMEM_AUDIT_PLAN"):
        Path(plan).with_name("diverting").touch()  # as the first backward pass does
    seen = []
    for _ in range(int(sys.argv[2])):
        try:
            seen.append([draw.choice(CALLS)(), everything()])
        except OSError:
            seen.append("failed")
        print("a line", file=log, flush=True)
Path(sys.argv[3]).write_text(json.dumps(seen))
