"""The child process that finds out whether llama.cpp can read a model and its adapters, without loading the model."""

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.store.gguf_header import Header
from llmrun.system.child_process import answer
from llmrun.types.layout import Layout


def check(job: tuple[Header, LoadOptions], _: object) -> None:
    from llmrun.native.context import new_context
    from llmrun.native.model import NativeModel

    header, options = job
    params = ModelParams(load_mode="none", metadata_overrides=options.params.metadata_overrides)
    model = NativeModel(header.path, params, Layout((), (), 0, ()), options.lora, dry=True, pooling=header.pooling)
    new_context(model, context_params_of(options, 256, model))


if __name__ == "__main__":
    answer(check)
