"""Implements `llmrun plan`, which prints where a model would be placed."""

from typing import Annotated, Any

import typer

from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.output import say
from llmrun.cli.parameters import AsJson, ModelName


@with_load_flags
def plan(
    keywords: dict[str, Any],
    model: ModelName = None,
    as_json: AsJson = False,
    retime: Annotated[bool, typer.Option("--retime", help="Time the devices again, as after a change.")] = False,
) -> None:
    """Show how a model would be placed and how fast it would be, without loading or downloading it."""
    import json

    from llmrun.runtime import plan
    from llmrun.store.catalogue import catalogue

    if model is None:
        say(f"Planning the default model, {catalogue().default}. Name another after `plan`.")
    result = plan.plan(model, retime=retime, **keywords)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        from llmrun.cli.plan_view import show

        show(result)
