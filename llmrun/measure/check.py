"""The child process that finds out whether llama.cpp can read a model and its adapters, without loading the model."""

from llmrun.child import answer
from llmrun.layout import Layout
from llmrun.options import LoadOptions
from llmrun.params import ModelParams
from llmrun.shape import context_shape
from llmrun.store.header import Header


def check(job: tuple[Header, LoadOptions], _: object) -> None:
    from llmrun.native.context import new_context
    from llmrun.native.model import NativeModel

    header, options = job
    params = ModelParams(load_mode="none", metadata_overrides=options.params.metadata_overrides)
    model = NativeModel(header.path, params, Layout((), (), 0, ()), options.lora, dry=True, pooling=header.pooling)
    new_context(model, context_shape(options, 256, model))


if __name__ == "__main__":
    answer(check)
