"""The flags that `chat`, `serve` and `plan` share, and their translation into the keywords of `llmrun.load`."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from llmrun.cli.completion import model_names
from llmrun.cli.output import show_log
from llmrun.errors import ArgumentError

Model = Annotated[
    str | None,
    typer.Argument(
        help="A path, OWNER/REPO[:QUANT], or a name from `llmrun ls --all`.",
        show_default=False,
        autocompletion=model_names,
    ),
]


def option(*names: str, metavar: str = "N", help: str) -> Any:
    names_of_values = model_names if metavar == "MODEL" else None
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, autocompletion=names_of_values)


Rpc = Annotated[list[str] | None, option("--rpc", metavar="HOST:PORT,...", help="Plain workers to use.")]
Presets = Annotated[str | None, option("--presets", metavar="FILE", help="Presets, in place of the usual file.")]
ModelsDir = Annotated[list[str] | None, option("--models-dir", metavar="FOLDER", help="Know the GGUFs here by name.")]


def load_keywords(
    context: Annotated[
        int | None,
        option(
            "-c",
            "--ctx-size",
            help="Tokens in the KV pool that all requests share. By default it is chosen; 0 is the model's.",
        ),
    ] = None,
    threads: Annotated[int | None, option("-t", "--threads", help="CPU threads; by default one per core.")] = None,
    parallel: Annotated[
        int | None, option("-np", "--parallel", help="Requests that run at once, by default 8. Others wait.")
    ] = None,
    batch_size: Annotated[int | None, option("-b", "--batch-size", help="Tokens in a step; by default chosen.")] = None,
    ubatch_size: Annotated[
        int | None,
        option(
            "-ub", "--ubatch-size", help="Tokens in a pass over the weights; by default chosen, or 512 on one device."
        ),
    ] = None,
    flash_attention: Annotated[
        str | None, option("-fa", "--flash-attn", metavar="on|off|auto", help="Flash attention; by default auto.")
    ] = None,
    cache_type_k: Annotated[
        str | None,
        option("-ctk", "--cache-type-k", metavar="TYPE", help="Type of cached keys: f16 by default, q8_0..."),
    ] = None,
    cache_type_v: Annotated[
        str | None, option("-ctv", "--cache-type-v", metavar="TYPE", help="Type of cached values.")
    ] = None,
    rpc: Rpc = None,
    local: Annotated[bool, typer.Option("--local", help="Ignore paired workers.")] = False,
    worker_wait: Annotated[
        float | None,
        option("--worker-wait", metavar="SECONDS", help="How long to wait for a lost worker; by default 60."),
    ] = None,
    devices: Annotated[
        list[str] | None,
        option("-dev", "--device", metavar="NAME,...", help="Devices that may take layers; `none` is the CPU alone."),
    ] = None,
    tensor_split: Annotated[
        str | None, option("-ts", "--tensor-split", metavar="N,...", help="Each device's share of the layers.")
    ] = None,
    layers: Annotated[
        list[str] | None, option("--layers", metavar="NAME=N,...", help="Exact blocks per device, in that order.")
    ] = None,
    memory: Annotated[
        list[str] | None, option("--memory", metavar="NAME=SIZE,...", help="The most to use on a device, such as 6G.")
    ] = None,
    gpu_layers: Annotated[
        str | None,
        option("-ngl", "--gpu-layers", "--n-gpu-layers", help="How many of the last layers leave the CPU, or `all`."),
    ] = None,
    split_mode: Annotated[
        str | None, option("-sm", "--split-mode", metavar="MODE", help="layer (the default), none, row or tensor.")
    ] = None,
    main_gpu: Annotated[
        str | None, option("-mg", "--main-gpu", metavar="DEVICE", help="The device of `-sm none`, by name or index.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        option("-ot", "--override-tensor", metavar="REGEX=DEVICE,...", help="Put matching tensors on a device."),
    ] = None,
    cpu_moe: Annotated[bool, typer.Option("-cmoe", "--cpu-moe", help="Keep all experts in RAM.")] = False,
    n_cpu_moe: Annotated[
        int | None, option("-ncmoe", "--n-cpu-moe", help="Keep the experts of the first N blocks in RAM.")
    ] = None,
    lora: Annotated[list[str] | None, option("--lora", metavar="FILE,...", help="LoRA adapters, as GGUF.")] = None,
    chat_template_file: Annotated[
        str | None, option("--chat-template-file", metavar="FILE", help="A jinja template in place of the model's.")
    ] = None,
    spec: Annotated[str | None, option("--spec", metavar="auto|off", help="Speculation; by default auto.")] = None,
    draft_tokens: Annotated[
        int | None, option("--draft-tokens", help="A fixed draft length, up to 255, in place of the adaptive one.")
    ] = None,
    draft_model: Annotated[
        str | None,
        option("-md", "--model-draft", "--spec-draft-model", metavar="MODEL", help="A small model that drafts too."),
    ] = None,
    draft_context: Annotated[
        int | None, option("--draft-context", help="Tokens in the draft model's KV pool; by default 8192.")
    ] = None,
    idle_empty: Annotated[
        float | None, option("--idle-empty", metavar="SECONDS", help="Empty the device cache when idle that long.")
    ] = None,
    idle_unload: Annotated[
        float | None, option("--idle-unload", metavar="SECONDS", help="Unload a model when idle that long.")
    ] = None,
    presets: Presets = None,
    models_dir: ModelsDir = None,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Show llama.cpp's log.")] = False,
) -> dict[str, Any]:
    """A flag that is left out is None, so that a preset's value shows through."""
    show_log(verbose)
    device_names = split_commas(devices)
    return {
        "context": context,
        "threads": None if threads in (0, -1) else threads,  # llama-server's spellings of "you choose"
        "parallel": None if parallel == -1 else parallel,
        "batch_size": batch_size,
        "ubatch_size": ubatch_size,
        "flash_attention": _FLASH_SPELLINGS.get(flash_attention or "", flash_attention),
        "cache_type_k": cache_type_k,
        "cache_type_v": cache_type_v,
        "rpc": split_commas(rpc) or None,
        "local": local or None,
        "worker_wait": worker_wait,
        "devices": [] if device_names == ["none"] else device_names or None,
        "tensor_split": None if tensor_split is None else [_number(each) for each in re.split("[,/]", tensor_split)],
        "layers": [(name, _number(count)) for name, count in _assignments("--layers", layers, "CPU=10,CUDA0=22")]
        or None,
        "memory": _assignments("--memory", memory, "CUDA0=6G,CPU=500M") or None,
        "gpu_layers": {None: None, "auto": None, "all": -1}.get(gpu_layers, _number(gpu_layers or "")),
        "split_mode": split_mode,
        "main_gpu": None if main_gpu is None else _number(main_gpu),
        "tensor_overrides": _assignments("-ot", overrides, "ffn_up=CPU") or None,
        "cpu_experts": cpu_moe or n_cpu_moe,
        "lora": split_commas(lora) or None,
        "chat_template_file": chat_template_file,
        "spec": spec,
        "draft_tokens": draft_tokens,
        "draft_model": draft_model,
        "draft_context": draft_context,
        "idle_empty": idle_empty,
        "idle_unload": idle_unload,
        "presets": presets,
        "models_dir": models_dir,
    }


_FLASH_SPELLINGS = {
    "1": "on",
    "true": "on",
    "enabled": "on",
    "0": "off",
    "false": "off",
    "disabled": "off",
    "-1": "auto",
}


def with_load_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags above. It receives them as its first argument, a dictionary."""
    shared = inspect.signature(load_keywords).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(load_keywords(**{name: values.pop(name) for name in shared}), **values)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def split_commas(values: Iterable[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _assignments(flag: str, values: Iterable[str] | None, example: str) -> list[tuple[str, str]]:
    pairs = []
    for value in values or ():
        for item in re.split(r",(?![^{}]*})", value):  # a regular expression's {1,2} stays whole
            name, _, assigned = item.strip().rpartition("=")
            if not name or not assigned:
                raise ArgumentError(f"{flag} can't read {item!r}. Write it like {example}.")
            pairs.append((name, assigned))
    return pairs


def _number(text: str) -> int | float | str:
    """What isn't a number stays text, for ModelParams to take as a name or to refuse in its own words."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text
