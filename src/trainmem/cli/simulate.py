"""`trainmem simulate`."""

from typing import Annotated, Any

import typer

from trainmem.cli.common import Json, Out, check_out, show, working, write_out
from trainmem.errors import InputError


def simulate(
    scenario: Annotated[str | None, typer.Argument(help="Leave it out for the list.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change a parameter; may be repeated."),
    ] = None,
    runs: Annotated[int | None, typer.Option(help="How many runs.")] = None,
    steps: Annotated[int | None, typer.Option(help="How many steps in each.")] = None,
    seed: Annotated[int | None, typer.Option(help="For all random draws.")] = None,
    as_list: Annotated[bool, typer.Option("--list", help="List the scenarios.")] = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Run stochastic approximation beside its predicted limits."""
    with working():
        check_out(out, "simulate")
        from trainmem.sa import scenarios

        if as_list or scenario in (None, "list"):
            data: dict[str, Any] = {"scenarios": scenarios.catalogue()}
            text = "\n".join(map(_entry, data["scenarios"]))
        else:
            sizes = {"runs": runs, "steps": steps, "seed": seed}
            parameters = {name: size for name, size in sizes.items() if size is not None}
            outcome = scenarios.scenario(str(scenario), **parameters | _parsed(settings or []))
            text, data = str(outcome), outcome.to_dict()
            write_out(outcome, out, "simulate")
    show(text, data, as_json)


def _entry(scenario: dict[str, Any]) -> str:
    parameters = " ".join(f"{name}={value}" for name, value in scenario["parameters"].items())
    return f"{scenario['name']:17}{scenario['idea']}\n{'':19}{parameters}"


def _parsed(settings: list[str]) -> dict[str, Any]:
    for setting in settings:
        if "=" not in setting:
            raise InputError(f"--set takes NAME=VALUE, such as --set runs=100, not {setting!r}.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in settings)}
