"""Defines a `Plan` and its parts: where a model is placed, why, and how fast it should be there."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from llmrun.config.cpu_settings import CpuSettings
from llmrun.config.load_options import LoadOptions
from llmrun.config.projector import Projector
from llmrun.config.sequences import Sequences
from llmrun.errors import ArgumentError
from llmrun.types.workers import Worker


@dataclass(frozen=True)
class DevicePlan:
    """Holds what a plan puts on one device."""

    name: str
    blocks: int  # transformer blocks
    output: bool  # whether it holds the output layer
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    budget_bytes: int = 0  # the most that the planner may use there
    moe_cache_bytes: int = 0  # the part of `compute_bytes` that caches experts
    projector_bytes: int = 0  # kept free for the projector's weights and buffers, which the first image loads

    @property
    def used_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes + self.projector_bytes

    def __str__(self) -> str:
        parts = []
        if self.blocks:
            parts.append("1 block" if self.blocks == 1 else f"{self.blocks} blocks")
        if self.output:
            parts.append("the output layer")
        return f"{self.name}: {' and '.join(parts) or 'no block'}"


@dataclass(frozen=True)
class DeviceMemory:
    """Holds what a loaded model holds on a device now."""

    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    used_bytes: int
    available_bytes: int  # what is left of its budget, or what the device has free if that is less


@dataclass(frozen=True)
class Unused:
    """A device that the plan leaves out. The reason continues a sentence after the name."""

    name: str
    reason: str


@dataclass(frozen=True)
class PredictedTurn:
    """The prediction for one request with a long prompt, none of it cached."""

    prompt_tokens: int
    reply_tokens: int
    first_token_s: float
    decode_tokens_per_s: float

    @property
    def total_s(self) -> float:
        return self.first_token_s + self.reply_tokens / self.decode_tokens_per_s


@dataclass(frozen=True)
class Predicted:
    """The speeds that are predicted for one request at a time."""

    decode_tokens_per_s: float  # at the start of a conversation
    prefill_tokens_per_s: float  # of a 512-token prompt
    turn: PredictedTurn | None = None  # known only where the devices were timed


@dataclass(frozen=True)
class Quant:
    """One of a repository's quants, and how it would run here. Context and speed are None if it doesn't fit."""

    name: str
    file_bytes: int
    fits: bool
    context: int | None = None
    decode_tokens_per_s: float | None = None


@dataclass(frozen=True)
class Draft:
    """The placement of a draft model."""

    device: str
    options: LoadOptions  # the draft model's own
    devices: tuple[DevicePlan, ...]
    sequences: Sequences

    def added_to(self, devices: Sequence[DevicePlan]) -> tuple[DevicePlan, ...]:
        """Returns the main model's devices with the draft model's bytes added.

        The budgets grow too, since these bytes were taken out of them before the main model was planned.
        """
        merged = {each.name: each for each in devices}
        for own in self.devices:
            empty = DevicePlan(own.name, blocks=0, output=False, weights_bytes=0, kv_bytes=0, compute_bytes=0)
            other = merged.get(own.name, empty)
            merged[own.name] = replace(
                other,
                weights_bytes=other.weights_bytes + own.weights_bytes,
                kv_bytes=other.kv_bytes + own.kv_bytes,
                compute_bytes=other.compute_bytes + own.compute_bytes,
                budget_bytes=other.budget_bytes + own.used_bytes,
            )
        return tuple(merged.values())


@dataclass(frozen=True)
class Recipe:
    """The private part of a Plan: the model, and options that leave nothing to choose, so that it loads as planned."""

    options: LoadOptions
    output: str | None = None  # the output layer's device, where the options' `layers` leave that open
    model: str = ""
    name: str = ""
    settings: tuple[tuple[str, object], ...] = ()  # a preset's sampling defaults
    draft: Draft | None = None
    paired: tuple[Worker, ...] = ()  # the paired workers that the options name
    sequences: Sequences | None = None  # `options.parallel` stays as the user gave it
    given_settings: CpuSettings | None = None  # the user's, for a load that can't follow the plan
    projector: Projector | None = None
    projector_threads: int = 1

    @property
    def workers(self) -> tuple[str, ...]:
        """Returns the names of the plain and the paired workers that the load uses."""
        return (*self.options.params.rpc, *(each.name for each in self.paired))


@dataclass(frozen=True)
class Plan:
    """A model's placement, context and predicted speed. `llmrun.plan` makes one, and `llmrun.load` follows it."""

    context: int  # the KV pool, in tokens
    devices: tuple[DevicePlan, ...]  # in the order that a token passes them, after the host
    unused: tuple[Unused, ...]
    predicted: Predicted | None
    ubatch_size: int
    cpu_experts: int = 0  # the leading blocks whose experts stay in RAM
    notes: tuple[str, ...] = ()
    llama_server_flags: tuple[str, ...] = ()
    quants: tuple[Quant, ...] = ()
    draft_device: str | None = None  # the device whose bytes include the drafter's
    parallel: int = 1  # the slots, which is the most requests that run at once
    spare_sequences: int = 0  # beyond one for each slot; they keep cached prefixes and checkpoints on the devices
    _recipe: Recipe | None = field(default=None, repr=False)
    drafter: str | None = None  # the kind of head, or the draft model's file
    projector: str | None = None  # its file's name, if the model sees images
    projector_device: str | None = None  # the device that encodes them

    @property
    def recipe(self) -> Recipe:
        """Returns what a load needs to follow the plan. It is for llmrun's own use."""
        if not self._recipe:
            raise ArgumentError("This Plan was not made by llmrun.plan, so it names no model. Make it with that.")
        return self._recipe

    def to_dict(self) -> dict[str, Any]:
        """Returns the plan as `llmrun plan --json` prints it."""
        return asdict(self, dict_factory=_json_object)

    def __str__(self) -> str:
        parts = [str(device) for device in self.devices if device.blocks or device.output]
        experts = f"; experts of {self.cpu_experts} blocks in RAM" if self.cpu_experts else ""
        draft = f"; the {drafter_noun(self)} on {self.draft_device}" if self.draft_device else ""
        projector = f"; the projector on {self.projector_device}" if self.projector_device else ""
        slots = "1 slot" if self.parallel == 1 else f"{self.parallel} slots"
        return f"{', '.join(parts)}{experts}{draft}{projector}; {slots}; context {self.context}"


def bytes_without_projector(device: DevicePlan) -> int:
    """Returns the bytes that a load takes at once. Other models make no room for images that may never come."""
    return device.used_bytes - device.projector_bytes


def drafter_noun(plan: Plan) -> str:
    """Returns what the plan's drafter is, to follow "the"."""
    return plan.drafter if plan.drafter and plan.drafter.endswith(" head") else "draft model"


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a dataclass's public fields, with lists for tuples."""
    public = [(name, value) for name, value in fields if not name.startswith("_")]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in public}
