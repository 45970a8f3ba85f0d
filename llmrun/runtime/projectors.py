"""Reads the projector of a load: the one that `--mmproj` names, or else the one that is found on disk."""

from llmrun.chat.images.markers import NO_PROJECTOR
from llmrun.config.load_options import LoadOptions
from llmrun.errors import ArgumentError
from llmrun.store.gguf_header import Header
from llmrun.store.projectors import Found, find_projector, named_projector


def projector_for(model: Header, options: LoadOptions) -> Found:
    """Returns the projector, or else why there is none. Raises an Error if a named one doesn't suit the model."""
    if options.mmproj and model.pooling:
        raise ArgumentError(f"{model.path.name} writes no text, and llmrun embeds no images. Leave out --mmproj.")
    if options.mmproj:
        return Found(named_projector(options.mmproj, model))
    if options.mmproj is False:
        return Found(why_none="it was loaded with --no-mmproj.")
    found = Found() if model.pooling else find_projector(model)
    return found if found.projector or found.why_none else Found(why_none=NO_PROJECTOR)
