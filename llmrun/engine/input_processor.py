"""Takes the parent's commands for either kind of loop, and keeps tokenising and other set-up off the decode thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple

from llmrun.engine.controls import Controls
from llmrun.engine.loop import EngineLoop, Work
from llmrun.engine.output_buffer import Emit
from llmrun.engine.protocol import (
    SEES_NO_IMAGES,
    Answer,
    Cancel,
    Command,
    CountImagePrompt,
    Detokenize,
    Embed,
    Failed,
    Generate,
    Pixels,
    Quit,
    Tokenize,
)
from llmrun.errors import ArgumentError, EngineError, Error
from llmrun.native.vocabulary import Vocabulary
from llmrun.types.images import ImagePrompt

_QUICK_LENGTH = 2**13  # characters or tokens, which take some milliseconds
_MOST_COUNTED_TOKENS = 2**20
_USUAL_CHARACTERS_PER_TOKEN = 4


class ImageHandlers(NamedTuple):
    """Carry out the commands that only a model with a projector takes."""

    count: Callable[[ImagePrompt], int]
    add_pixels: Callable[[int, Pixels], None]


class InputProcessor(Generic[Work]):
    """Answers what needs only the vocabulary, and passes the rest to the loop's inbox.

    One thread calls `handle`, in the order of the commands. `prepare` checks a request and turns it into the loop's
    work; it raises the request's error, and may be called on several threads.
    """

    def __init__(
        self,
        loop: EngineLoop[Work],
        prepare: Callable[[int, Generate | Embed], Work],
        controls: Controls,
        vocabulary: Vocabulary,
        emit: Emit,
        images: ImageHandlers | None = None,
    ) -> None:
        self._images = images
        self._loop = loop
        self._prepare = prepare
        self._controls = controls
        self._vocabulary = vocabulary
        self._emit = emit
        # Images, grammars and long texts each get a thread, so that plain requests wait for none of them.
        self._image_thread = ThreadPoolExecutor(1, "llmrun_images")
        self._grammar_thread = ThreadPoolExecutor(1, "llmrun_grammars")
        self._long_text_thread = ThreadPoolExecutor(1, "llmrun_texts")
        self._deferred: set[int] = set()  # the requests on those threads that have not been cancelled

    def on_arrival(self, id: int, command: Command) -> None:
        """Sees each command before it queues for `handle`, so that a cancellation waits for no text ahead of it.

        `handle` repeats the cancellation, in case its own request was one of those texts.
        """
        if isinstance(command, Cancel):
            self._loop.cancel(id)

    def handle(self, id: int, command: Command) -> None:
        if isinstance(command, Pixels):
            self._image_thread.submit(self._add_pixels, id, command)
        elif isinstance(command, Generate | CountImagePrompt) and isinstance(command.prompt, ImagePrompt):
            self._defer(self._image_thread, id, command)
        elif isinstance(command, Generate) and (command.constraint or command.processors):  # whose imports take time
            self._defer(self._grammar_thread, id, command)
        elif _length_of(command) > _QUICK_LENGTH:
            self._defer(self._long_text_thread, id, command)
        else:
            self._carry_out(id, command)

    def _add_pixels(self, id: int, pixels: Pixels) -> None:
        assert self._images
        self._images.add_pixels(id, pixels)
        self._loop.wake()

    def _carry_out(self, id: int, command: Command) -> None:
        assert not isinstance(command, Pixels)
        try:
            match command:
                case Generate() | Embed():
                    self._loop.submit(self._prepare(id, command))
                case Cancel():
                    self._deferred.discard(id)
                    self._loop.cancel(id)
                case Quit():
                    self._loop.quit()
                case Tokenize():
                    self._emit([(id, Answer(self._tokenize(command)))])
                case CountImagePrompt():
                    if not self._images:
                        raise ArgumentError(SEES_NO_IMAGES)
                    self._emit([(id, Answer(self._images.count(command.prompt)))])
                case Detokenize(tokens, as_pieces=True):
                    self._emit([(id, Answer([self._vocabulary.piece(token)[0] for token in tokens]))])
                case Detokenize():
                    self._emit([(id, Answer(self._vocabulary.detokenize(command.tokens)))])
                case _:
                    self._loop.call(id, lambda: self._controls.carry_out(command))
        except Error as error:
            self._emit([(id, Failed(error))])

    def _defer(self, thread: ThreadPoolExecutor, id: int, command: Command) -> None:
        def carry_out() -> None:
            try:
                if id in self._deferred:
                    self._carry_out(id, command)
            except BaseException as error:  # a panic in llguidance is no Exception
                self._emit([(id, Failed(EngineError(f"The request could not be prepared: {error}")))])
            if id not in self._deferred:  # it was cancelled meanwhile
                self._loop.cancel(id)
            self._deferred.discard(id)

        self._deferred.add(id)
        thread.submit(carry_out)

    def _tokenize(self, command: Tokenize) -> list[int] | int:
        if command.as_prompt:
            return self._count_prompt_tokens(command.text)
        return self._vocabulary.tokenize(
            command.text, add_special=command.add_special, parse_special=command.parse_special
        )

    def _count_prompt_tokens(self, text: str) -> int:
        """For a text that is beyond any context, the count is an estimate from its start."""
        start = text
        if len(text) > _MOST_COUNTED_TOKENS * _USUAL_CHARACTERS_PER_TOKEN:
            start = self._vocabulary.enough_of(text, _MOST_COUNTED_TOKENS)
        count = len(self._vocabulary.prompt(start))
        return count * len(text) // len(start) if len(start) < len(text) else count


def _length_of(command: Command) -> int:
    """Returns the characters or tokens of a command that may be put off, and 0 for one that keeps its place."""
    match command:
        case Generate(prompt=str() | tuple() as prompt):
            return len(prompt) + (command.infill.characters if command.infill else 0)
        case Tokenize():
            return len(command.text)
        case Detokenize():
            return len(command.tokens)
    return 0
