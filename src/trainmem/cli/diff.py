"""`trainmem diff`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainmem.cli.common import Json, Out, check_out, show, working, write_out


def diff(
    a: Annotated[Path, Argument(help="A checkpoint file or folder, or a record.")],
    b: Annotated[Path, Argument(help="Another of the same kind.")],
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Unpickle the files, which can run any code in them.")
    ] = False,
    tolerance: Annotated[
        float,
        Option(help="Let each tensor of two checkpoints differ by this relative L2 distance."),
    ] = 0.0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints or two records. The exit status is 0 if equal, and 1 if not."""
    from trainmem.records.comparing import diff as compare

    with working():
        check_out(out, "diff")
        result = compare(a, b, allow_pickle=allow_pickle, tolerance=tolerance)
        write_out(result, out, "diff")
    show(str(result), result.to_dict(), as_json)
    kinds = {difference.kind for difference in result.differences}
    # What a damaged file holds shows as absent, which proves no difference.
    undecided = "unread" in kinds and kinds <= {"unread", "absent"}
    raise typer.Exit(0 if result.equal else 2 if undecided else 1)
