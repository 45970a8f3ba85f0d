"""Reads the parent's commands, and does off the decode thread all that can be: tokenising, checking, setting up."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llmrun.engine.cache_controls import CacheControls
from llmrun.engine.core import EngineCore
from llmrun.engine.output_buffer import Emit
from llmrun.engine.protocol import Accepted, Answer, Cancel, Command, Detokenize, Embed, Failed, Generate, Tokenize
from llmrun.engine.request import Request
from llmrun.engine.sample.grammar_compiler import GrammarCompiler
from llmrun.errors import ArgumentError, ContextOverflowError, EngineError, Error
from llmrun.native.vocabulary import Vocabulary
from llmrun.types.constraints import Constraint

_QUICK_LENGTH = 2**13  # characters or tokens, which take some milliseconds
_MOST_COUNTED = 2**20  # tokens


class InputProcessor:
    def __init__(
        self, loop: EngineCore, controls: CacheControls, vocabulary: Vocabulary, max_length: int, emit: Emit
    ) -> None:
        self._loop, self._vocabulary, self._max_length, self._emit = loop, vocabulary, max_length, emit
        self._controls, self._grammars = controls, GrammarCompiler(vocabulary)
        # For grammars and for long texts, so that plain requests wait for neither.
        self._compiler, self._reader = ThreadPoolExecutor(1, "llmrun_grammars"), ThreadPoolExecutor(1, "llmrun_texts")
        self._deferred: set[int] = set()

    def hurry(self, id: int, command: Command) -> None:
        """A cancellation doesn't wait for long texts ahead of it. `handle` repeats it, in case its own was one."""
        if isinstance(command, Cancel):
            self._loop.cancel(id)

    def handle(self, id: int, command: Command) -> None:
        match command:
            case Generate(constraint=Constraint()):
                self._defer(self._compiler, id, command)
            case Generate(prompt=given) | Tokenize(text=given) | Detokenize(tokens=given) if len(given) > _QUICK_LENGTH:
                self._defer(self._reader, id, command)
            case _:
                self._carry_out(id, command)

    def _carry_out(self, id: int, command: Command) -> None:
        try:
            match command:
                case Generate():
                    self._generate(id, command)
                case Cancel():
                    self._deferred.discard(id)
                    self._loop.cancel(id)
                case Tokenize() | Detokenize():
                    self._emit([(id, translate(self._vocabulary, command))])
                case Embed():
                    raise ArgumentError(
                        "This model writes text. For vectors or scores, load one that is made for that."
                    )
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

    def _tokens(self, prompt: str | tuple[int, ...]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        tokens = self._vocabulary.prompt(start := self._vocabulary.enough_of(prompt, self._max_length))
        if len(start) < len(prompt):
            raise ContextOverflowError(len(tokens) * len(prompt) // len(start), self._max_length, is_exact=False)
        return tokens

    def _generate(self, id: int, command: Generate) -> None:
        prompt = self._tokens(command.prompt)
        if not prompt:
            raise ArgumentError("The prompt is empty. Give at least one token to go on from.")
        if (length := len(prompt) + max(map(len, filter(None, command.made)), default=0)) >= self._max_length:
            raise ContextOverflowError(length, self._max_length)
        self._vocabulary.check([*prompt, *(token for token, _ in command.sampling.logit_bias)])
        grammar = self._grammars.compile(command.constraint, command.markers) if command.constraint else None
        choices = [
            Request(id, choice, command, prompt, self._vocabulary, self._max_length, grammar and grammar.copy())
            for choice in range(command.sampling.n)
            if not command.made or command.made[choice] is not None
        ]
        self._emit([(id, Accepted(len(prompt)))])
        self._loop.submit(choices)


def translate(vocabulary: Vocabulary, command: Tokenize | Detokenize) -> Answer:
    if isinstance(command, Detokenize):
        return Answer(vocabulary.detokenize(command.tokens))
    if command.as_prompt:
        start = (
            vocabulary.enough_of(command.text, _MOST_COUNTED) if len(command.text) > 4 * _MOST_COUNTED else command.text
        )
        return Answer(len(vocabulary.prompt(start)) * max(1, len(command.text)) // max(1, len(start)))
    return Answer(
        vocabulary.tokenize(command.text, add_special=command.add_special, parse_special=command.parse_special)
    )
