"""Turns a prompt with images into tokens and chunks. It needs no pixels for that, so a cached image costs nothing."""

import collections

from llmrun.engine.vision.encoder_cache import EncoderCache
from llmrun.engine.vision.projector_loader import ProjectorLoader
from llmrun.engine.vision.prompt_images import ImageChunk, PromptImages
from llmrun.errors import ArgumentError, ModelError
from llmrun.native.projector import NativeChunk
from llmrun.native.vocabulary import Vocabulary
from llmrun.types.batch import IMAGE_TOKEN
from llmrun.types.images import ImagePrompt


class ImageInputs:
    """Prepares prompts with images, on one of the input processor's threads."""

    def __init__(self, loader: ProjectorLoader, vocabulary: Vocabulary, cache: EncoderCache) -> None:
        self._loader = loader
        self._vocabulary = vocabulary
        self._cache = cache

    def tokenize(self, prompt: ImagePrompt, owner: int | None = None) -> tuple[list[int], PromptImages]:
        """Returns a token for each cell, and the chunks. With an `owner`, no other request shares their rows."""
        projector = self._loader.get()
        runs = projector.split(prompt.parts, {})
        bos = self._vocabulary.bos
        tokens = [] if isinstance(runs[0], list) and runs[0][:1] == bos else list(bos)
        position = len(tokens)
        chunks = []
        tiles = collections.Counter[int]()
        for run in runs:
            if isinstance(run, list):
                self._check_tokens(run)
                tokens += run
                position += len(run)
                continue
            if not projector.is_causal:
                self._check_fits_a_ubatch(run)
            tiles[run.part] += 1
            content = repr((self._loader.identity, prompt.parts[run.part], tiles[run.part], run.cells))
            positions = run.mrope_positions(position) if projector.has_mrope else None
            position += run.position_count
            end = len(tokens) + run.cells
            chunks.append(ImageChunk(run.part, len(tokens), end, content, (content, owner), position, positions))
            tokens += [IMAGE_TOKEN] * run.cells
        if not isinstance(runs[-1], list):
            raise ArgumentError("The prompt ends with an image, and the model needs text to go on from. Add some.")
        return tokens, PromptImages(prompt.parts, chunks, projector.is_causal, self._cache)

    def _check_tokens(self, tokens: list[int]) -> None:
        if min(tokens) < 0:
            raise ModelError(
                f"The projector {self._loader.name} is for another model: this one lacks its tokens that mark an "
                "image. Give the one that was published with the model as --mmproj."
            )

    def _check_fits_a_ubatch(self, chunk: NativeChunk) -> None:
        if chunk.cells > self._loader.ubatch_size:
            raise ArgumentError(
                f"This model reads an image's {chunk.cells} tokens in one pass, and its ubatch has only "
                f"{self._loader.ubatch_size}. Load it with -ub {chunk.cells} or more."
            )
