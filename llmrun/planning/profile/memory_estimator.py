"""Weighs one model's placements against this moment's budgets."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from llmrun.config.context_params import context_params_of
from llmrun.native.devices import all_devices, prepare_for
from llmrun.native.dry_run import DryModel
from llmrun.native.log import recording
from llmrun.planning.job import PlanJob
from llmrun.planning.profile.draft_placement import place_draft
from llmrun.planning.profile.shared_machines import machine_of
from llmrun.planning.profile.sizing import survey
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search import budgets
from llmrun.planning.search.choice import contexts
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.topology import Node
from llmrun.system.ram import free_ram_bytes
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import Layout, resolve
from llmrun.types.plans import DevicePlan, Recipe

Weighed = tuple[int, tuple[DevicePlan, ...]]
"""A context, and what each device then holds and may hold."""


class MemoryEstimator:
    def __init__(self, job: PlanJob) -> None:
        self._job = job
        prepare_for(job.workers)
        with recording():
            found = all_devices(job.workers)
        found = [replace(each, free_bytes=free_ram_bytes()) if each.kind == "cpu" else each for each in found]
        self.found = budgets.with_more_free(found, job.freeable)
        self.caps = budgets.caps_by_name(job.options.memory, self.found)
        self._held = collections.Counter(job.held)
        self._machines = {each.name: machine_of(each.worker) for each in found if each.worker}
        self.draft = place_draft(job.draft, job.options, self.found, self._nodes()) if job.draft else None
        for each in self.draft.devices if self.draft else ():
            self._held[each.name] += each.used_bytes
            self.found = budgets.with_more_free(self.found, {each.name: -each.used_bytes})
        self._stand_in = StubRpcServer(self.found)
        self.nodes = self._nodes()

    @functools.cached_property
    def survey(self) -> tuple[Sizes, int]:
        return survey(self._job.header, self._job.options, self.found)

    def layout(self, recipe: Recipe, found: list[Device] | None = None) -> Layout:
        return resolve(recipe.options.params, found or self.found, recipe.output, self._job.header.is_tied)

    def weigh(self, recipe: Recipe, every_context: bool = False) -> Iterator[Weighed]:
        """At the recipe's context, or else at each that may be chosen, longest first."""
        options, found = recipe.options, self._stand_in.devices
        with DryModel(self._job.header, options.params, self.layout(recipe, found), find(CPU, found)) as dry:
            ladder = contexts(dry.model.trained_context)
            if options.context is not None:
                wanted = options.context or dry.model.trained_context or ladder[0]
                ladder = [wanted, *(each for each in ladder if every_context and each < wanted)]
            for context in ladder:
                footprint = dry.footprint(context_params_of(options, context, dry.model), self._stand_in.buffer_bytes)
                blocks = [work for block, work in footprint.graph.work.items() if block is not None]
                nodes_per_block = sum(work.nodes + work.views for work in blocks) / max(1, len(blocks))
                yield context, budgets.with_budgets(footprint.devices, self.nodes, nodes_per_block)

    def might_load(self, devices: Iterable[DevicePlan]) -> bool:
        """Inside the caps, but without margins, and with the host's weights read from the disk as they are needed."""
        for each in devices:
            device = find(each.name, self.found)
            resident_bytes = each.used_bytes - each.weights_bytes * (device.kind == "cpu")
            if each.used_bytes > self._cap(device) or resident_bytes > device.free_bytes:
                return False
        return True

    def _nodes(self) -> dict[str, Node]:
        return {
            each.name: budgets.node_for(each, self.found, self._machines.get(each.name, budgets.HERE), self._cap(each))
            for each in self.found
        }

    def _cap(self, device: Device) -> float:
        left = max(0, self.caps.get(device.name, math.inf) - self._held[device.name])
        return min(left, device.cap_bytes, self._job.learned.get(device.name, math.inf))
