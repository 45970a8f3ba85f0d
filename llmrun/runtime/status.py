"""Writes a model's state as the entry that `Model.status()` and the server's /status show."""

from typing import Any

from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.runtime.lifecycle.request_state import Totals
from llmrun.runtime.lifecycle.state import EngineStatus, Phase, State


def status_of(name: str, loaded_as: str, state: State, registry: WorkerRegistry) -> dict[str, Any]:
    plan = state.ready.plan if state.ready else None
    used_workers = plan.recipe.workers if plan and state.phase is Phase.READY else ()
    return {
        "name": name,
        "loaded_as": loaded_as,
        "path": str(state.spec.header.path),
        "state": state.phase.value,
        "recoveries": state.recoveries,
        **state.totals._asdict(),
        "error": str(state.error) if state.error else None,
        "pid": state.pid if state.engine is EngineStatus.ALIVE else None,
        "requests": state.request_count,
        "paused": state.pause is not None,
        "emptied": state.is_emptied,
        "plan": plan.to_dict() if plan else None,
        "workers": registry.status(used_workers),
        "progress": dict(state.progress),
    }


def unloaded_status(name: str) -> dict[str, Any]:
    """Returns the entry of a model that nobody has asked for yet."""
    return {
        "name": name,
        "loaded_as": name,
        "path": None,
        "state": Phase.UNLOADED.value,
        "recoveries": 0,
        **Totals()._asdict(),
        "error": None,
        "pid": None,
        "requests": 0,
        "paused": False,
        "emptied": False,
        "plan": None,
        "workers": [],
        "progress": {},
    }
