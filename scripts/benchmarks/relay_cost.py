"""Measures what the relay adds to one step over two plain workers, for a token and for a piece of 16 MiB.

The model is as wide as a 70B one, but has next to no arithmetic, and the workers are on bare loopback. Each step waits
for the one before it, so none of the relay's time is hidden.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.comparison import median_and_range, running_order
from benchmarks.workers import workers
from llmrun import ModelParams
from llmrun.cluster.client.sessions import new_session
from llmrun.cluster.relay.relay import Relay
from llmrun.config.context_params import ContextParams
from llmrun.rpc.probe import probe
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from llmrun.types.batch import Span
from llmrun.types.layout import resolve

if TYPE_CHECKING:
    from llmrun.native.context import Context

_SHAPE = LlamaShape(blocks=2, width=8192, hidden=32, heads=1, kv_heads=1, head_size=32, vocabulary=256)
_PARAMS = ContextParams(512, 1, 1, 1, 512, 512, threads=1, flash_attention="on", cache_type_k="f16", cache_type_v="f16")
_STEPS_BY_TOKENS = {1: 100, 512: 3}  # in a lap
_F16 = 1


def measure_relay_cost(laps: int) -> dict[str, Any]:
    """Prints a table, and returns the milliseconds of a step in each lap, by the step's tokens and the route."""
    results: dict[str, Any] = {}
    print("\n| Tokens in a step | Direct, ms | Relayed, ms | Added, ms | Range |\n|---|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmrun-"))) / "wide.gguf"
        write_llama(path, _SHAPE, lambda *_: _F16)
        contexts = {route: _context(path, route == "relayed", stack) for route in ("direct", "relayed")}
        for tokens in _STEPS_BY_TOKENS:
            step_ms: dict[str, list[float]] = {route: [] for route in contexts}
            for lap in range(laps):
                for route in running_order(contexts, lap):
                    step_ms[route].append(_median_step_ms(contexts[route], tokens))
            direct, relayed = step_ms.values()
            added = median_and_range([ours - theirs for ours, theirs in zip(relayed, direct, strict=True)])
            print(f"| {tokens} | {statistics.median(direct):.2f} | {statistics.median(relayed):.2f} | {added} |")
            results[str(tokens)] = step_ms
    return results


def _context(path: Path, is_relayed: bool, stack: contextlib.ExitStack) -> "Context":
    """Loads the model with a block on each of two new workers, until `stack` closes."""
    from llmrun.native.context import Context
    from llmrun.native.devices import all_devices
    from llmrun.native.model import NativeModel
    from llmrun.native.pipelined_context import PipelinedContext

    first, second = stack.enter_context(workers([None, None]))
    probed = probe([first, second])
    relay = Relay(probed, new_session("a benchmark", patience=1), on_failure=lambda _: None) if is_relayed else None
    params = ModelParams(layers=((first, 1), (second, 1)))
    layout = resolve(params, all_devices(relay.workers if relay else probed), output=second)
    model = stack.enter_context(contextlib.closing(NativeModel(path, params, layout)))
    context = PipelinedContext(model, _PARAMS, relay) if relay else Context(model, _PARAMS)
    return stack.enter_context(contextlib.closing(context))


def _median_step_ms(context: "Context", tokens: int) -> float:
    times_ms = []
    for _ in range(_STEPS_BY_TOKENS[tokens]):
        started = time.perf_counter()
        context.decode([Span(0, 0, [0] * tokens, outputs=1)])
        times_ms.append(1000 * (time.perf_counter() - started))
        context.clear()
    return statistics.median(times_ms)
