"""Turns a `Generate` command into its choices: it tokenises and checks the prompt, and compiles the grammar."""

from collections.abc import Callable, Sequence

from llmrun.engine.infill import InfillPrompts
from llmrun.engine.protocol import SEES_NO_IMAGES, Accepted, Embed, Generate, Notice
from llmrun.engine.request import Request
from llmrun.engine.sample.grammar_compiler import GrammarCompiler
from llmrun.engine.vision.inputs import ImageInputs
from llmrun.engine.vision.prompt_images import PromptImages
from llmrun.errors import ArgumentError, ContextOverflowError, Error
from llmrun.native.vocabulary import Vocabulary
from llmrun.types.images import ImagePrompt


class GenerationInputs:
    """Prepares the work of `EngineCore`, on the input processor's threads."""

    def __init__(
        self, vocabulary: Vocabulary, max_length: int, emit: Callable[[object], None], images: ImageInputs | None
    ) -> None:
        self._images = images
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._emit = emit
        self._grammars = GrammarCompiler(vocabulary)
        self._infill_prompts = InfillPrompts(vocabulary, max_length)

    def prepare(self, id: int, command: Generate | Embed) -> Sequence[Request]:
        """Returns the choices that have not finished yet, after telling the parent that the request is accepted."""
        if isinstance(command, Embed):
            raise ArgumentError(
                "This model writes text. For vectors or scores, load one that is made for that. If this one is, and "
                "its file doesn't say so, give --pooling."
            )
        prompt, images = self._tokens_of(id, command)
        self._check(prompt, command)
        grammar = self._grammars.compile(command.constraint, command.markers) if command.constraint else None
        choices = []
        for choice in range(command.sampling.n):
            if command.made and command.made[choice] is None:
                continue
            matcher = grammar.copy() if grammar else None
            choices.append(Request(id, choice, command, prompt, self._vocabulary, self._max_length, matcher, images))
        self._emit([(id, Accepted(len(prompt)))])
        return choices

    def count(self, prompt: ImagePrompt) -> int:
        """Returns the cells that a prompt with images takes."""
        tokens, _ = self._tokenize_with_images(prompt, owner=None)
        return len(tokens)

    def _tokens_of(self, id: int, command: Generate) -> tuple[Sequence[int], PromptImages | None]:
        prompt = command.prompt
        if isinstance(prompt, ImagePrompt):
            if command.sampling.prompt_logprobs:
                raise ArgumentError("An image has no tokens to give prompt_logprobs for. Leave that out.")
            return self._tokenize_with_images(prompt, owner=None if command.sampling.cache_prompt else id)
        if not isinstance(prompt, str):
            return prompt, None
        if command.infill:
            return self._infill_prompts.tokens(prompt, command.infill, command.sampling.max_tokens), None
        self._refuse_if_far_too_long(prompt)
        return self._vocabulary.prompt(prompt), None

    def _tokenize_with_images(self, prompt: ImagePrompt, owner: int | None) -> tuple[list[int], PromptImages | None]:
        """A conversation goes on without its old images if the projector can't be used, as it would with none."""
        self._refuse_if_far_too_long(prompt.text)
        try:
            if not self._images:
                raise ArgumentError(SEES_NO_IMAGES)
            return self._images.tokenize(prompt, owner)
        except Error as error:
            if prompt.placeholder is None:
                raise
            self._emit(Notice(f"Earlier images are left out of a prompt. {error}"))
        return self._vocabulary.prompt(prompt.text_with(prompt.placeholder)), None

    def _refuse_if_far_too_long(self, text: str) -> None:
        start = self._vocabulary.enough_of(text, self._max_length)
        if len(start) < len(text):
            estimate = len(self._vocabulary.prompt(start)) * len(text) // len(start)
            raise ContextOverflowError(estimate, self._max_length, is_exact=False)

    def _check(self, prompt: Sequence[int], command: Generate) -> None:
        if not prompt:
            raise ArgumentError("The prompt is empty. Give at least one token to go on from.")
        longest_reply = max((len(drawn) for drawn in command.made if drawn), default=0)
        length = len(prompt) + longest_reply
        if length >= self._max_length:
            raise ContextOverflowError(length, self._max_length)
        self._vocabulary.check(prompt)
        self._vocabulary.check([token for token, _ in command.sampling.logit_bias])
