"""Runs as a child process that finds out whether llama.cpp can read a model and its adapters, by a dry load."""

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.store.gguf_header import Header
from llmrun.system.child_process import answer
from llmrun.types.layout import Layout

_CONTEXT = 256  # any will do, so it is the smallest


def check(job: tuple[Header, LoadOptions], _: object) -> None:
    """Returns if the files can be read. Otherwise it raises, or llama.cpp aborts the process."""
    from llmrun.native.context_init import new_context
    from llmrun.native.model import NativeModel

    header, options = job
    params = ModelParams(load_mode="none", metadata_overrides=options.params.metadata_overrides)
    on_cpu = Layout((), (), 0, ())
    model = NativeModel(header.path, params, on_cpu, options.lora, dry=True, pooling=header.pooling)
    new_context(model, context_params_of(options, _CONTEXT, model))


if __name__ == "__main__":
    answer(check)
