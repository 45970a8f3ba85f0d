"""Finds what a placement would take of each device, by a dry load, and what each device can give at this moment.

A dry load allocates nothing. Its sizes come from llama.cpp itself, so they hold for any architecture that it loads.
"""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_settings import trained_context_of
from llmrun.config.sequences import Sequences
from llmrun.native.devices import all_devices, prepare_for
from llmrun.native.dry_run import DryModel
from llmrun.native.log import recording
from llmrun.planning.job import PlanJob
from llmrun.planning.profile.draft_placement import place_draft
from llmrun.planning.profile.shared_machines import machine_of
from llmrun.planning.profile.sizing import Survey, survey
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search import budgets
from llmrun.planning.search.context_length import contexts
from llmrun.planning.search.sequence_count import (
    SequenceLimits,
    choose_sequences,
    fewest_sequences,
    sequences_take_memory,
)
from llmrun.planning.search.topology import Node
from llmrun.planning.search.unified_memory import with_system_figures
from llmrun.system.ram import measure_ram
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import Layout, resolve
from llmrun.types.plans import DevicePlan, Draft, Recipe


class Estimate(NamedTuple):
    """Holds what each device holds with one context and one count of sequences, and its budget."""

    context: int
    sequences: Sequences
    devices: tuple[DevicePlan, ...]
    sequences_take_memory: bool

    @property
    def is_within_budgets(self) -> bool:
        return not budgets.over_budget(self.devices)


class MemoryEstimator:
    """Estimates the placements of one job's model, on the main thread of the planning child.

    Free memory is read once, when it is made. A draft model is placed then too, so `devices` and `nodes` show what is
    left for the target model.
    """

    def __init__(self, job: PlanJob) -> None:
        self._job = job
        self.devices = budgets.with_more_free(_find_devices(job), job.freeable)
        self.caps = budgets.caps_by_name(job.options.memory, self.devices)
        self._held_bytes = collections.Counter(job.held)
        self._machines = {each.name: machine_of(each.worker) for each in self.devices if each.worker}
        self.draft: Draft | None = None
        if job.draft:
            self.draft = place_draft(job.draft, job.options, self.devices, self._nodes())
            for each in self.draft.devices:
                self._held_bytes[each.name] += each.used_bytes
                self.devices = budgets.with_more_free(self.devices, {each.name: -each.used_bytes})
        self._stub = StubRpcServer(self.devices)
        self.nodes = self._nodes()

    @functools.cached_property
    def survey(self) -> Survey:
        """The model's sizes. They cost a dry load, which a plan without a search or a prediction doesn't need."""
        return survey(self._job.header, self._job.options, self.devices)

    def layout(self, recipe: Recipe) -> Layout:
        """Returns the recipe's placement in llama.cpp's terms."""
        return self._layout_on(self.devices, recipe)

    def estimates(self, recipe: Recipe, *, shorter_too: bool = False) -> Iterator[Estimate]:
        """Yields an estimate for each context that may be chosen, longest first.

        If the recipe sets a context, that is the only one, unless `shorter_too` asks for the shorter choices after it.
        The sequences are the recipe's, or else the fewest.
        """
        options = recipe.options
        with self._dry_model(recipe) as dry:
            sequences = recipe.sequences or fewest_sequences(SequenceLimits.of(options, None), dry.model)
            trained_context = trained_context_of(options, self._job.header)
            choices = contexts(trained_context)
            if options.context is not None:
                wanted = options.context or trained_context or choices[0]  # 0 asks for the trained one
                shorter = [each for each in choices if each < wanted] if shorter_too else []
                choices = [wanted, *shorter]
            for context in choices:
                yield self._estimate(dry, options, context, sequences)

    def with_more_sequences(self, recipe: Recipe, fewest: Estimate) -> Estimate:
        """Returns the estimate at the same context with the chosen sequences, unless the recipe has its own."""
        if recipe.sequences or not fewest.sequences_take_memory:
            return fewest
        estimates = {fewest.sequences: fewest}
        with self._dry_model(recipe) as dry:

            def estimate(sequences: Sequences) -> Estimate:
                if sequences not in estimates:
                    estimates[sequences] = self._estimate(dry, recipe.options, fewest.context, sequences)
                return estimates[sequences]

            chosen = choose_sequences(
                SequenceLimits.of(recipe.options, self._job.sequences),
                dry.model,
                kv_bytes=lambda sequences: sum(each.kv_bytes for each in estimate(sequences).devices),
                fits=lambda sequences: estimate(sequences).is_within_budgets,
            )
            return estimate(chosen)

    def might_load(self, devices: Iterable[DevicePlan]) -> bool:
        """Returns whether a placement keeps to the caps, and would fit without the margins.

        The host's weights needn't fit in RAM if they are mapped, since they can be read from the disk as needed.
        """
        is_mapped = self._job.options.params.load_mode in ("auto", "mmap")
        for each in devices:
            device = find(each.name, self.devices)
            mapped_bytes = each.weights_bytes if device.kind == "cpu" and is_mapped else 0
            resident_bytes = each.used_bytes - mapped_bytes
            if each.used_bytes > self._cap_bytes(device) or resident_bytes > device.free_bytes:
                return False
        return True

    def _dry_model(self, recipe: Recipe) -> DryModel:
        layout = self._layout_on(self._stub.devices, recipe)
        options = recipe.options
        return DryModel(self._job.header, options.params, layout, find(CPU, self._stub.devices), options.head)

    def _estimate(self, dry: DryModel, options: LoadOptions, context: int, sequences: Sequences) -> Estimate:
        footprint = dry.footprint(context_params_of(options, context, dry.model, sequences), self._stub.buffer_bytes)
        blocks = [work for block, work in footprint.graph.work.items() if block is not None]
        nodes_per_block = sum(work.nodes + work.views for work in blocks) / max(1, len(blocks))
        devices = budgets.with_budgets(footprint.devices, self.nodes, nodes_per_block)
        return Estimate(context, sequences, devices, sequences_take_memory(dry.model))

    def _layout_on(self, devices: list[Device], recipe: Recipe) -> Layout:
        options = recipe.options
        return resolve(options.params, devices, recipe.output, self._job.header.is_tied, bool(options.head))

    def _nodes(self) -> dict[str, Node]:
        nodes = {}
        for device in self.devices:
            machine = self._machines.get(device.name, budgets.THIS_MACHINE)
            nodes[device.name] = budgets.node_for(device, self.devices, machine, self._cap_bytes(device))
        return nodes

    def _cap_bytes(self, device: Device) -> float:
        """Returns the least of what is left of the user's cap, a paired worker's own, and one from a failed load."""
        left_bytes = max(0, self.caps.get(device.name, math.inf) - self._held_bytes[device.name])
        return min(left_bytes, device.cap_bytes, self._job.learned.get(device.name, math.inf))


def _find_devices(job: PlanJob) -> list[Device]:
    prepare_for(job.workers)
    with recording():
        devices = all_devices(job.workers)
    return with_system_figures(devices, measure_ram())
