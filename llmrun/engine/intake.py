"""Reads the parent's commands, and does off the decode thread all that can be: tokenising, checking, setting up."""

from concurrent.futures import ThreadPoolExecutor

from llmrun.engine.controls import Controls
from llmrun.engine.grammar import Grammar, Grammars
from llmrun.engine.loop import Loop
from llmrun.engine.outbox import Emit
from llmrun.engine.protocol import Accepted, Answer, Cancel, Command, Detokenize, Embed, Failed, Generate, Tokenize
from llmrun.engine.request import Request
from llmrun.errors import ArgumentError, ContextOverflowError, EngineError, Error
from llmrun.native.vocabulary import Vocabulary


class Intake:
    def __init__(self, loop: Loop, controls: Controls, vocabulary: Vocabulary, max_length: int, emit: Emit) -> None:
        self._loop, self._vocabulary, self._max_length, self._emit = loop, vocabulary, max_length, emit
        self._controls, self._grammars = controls, Grammars(vocabulary)
        self._compiler = ThreadPoolExecutor(1, "llmrun_grammars")  # so that plain requests don't wait for it
        self._compiling: set[int] = set()

    def hurry(self, id: int, command: Command) -> None:
        """A cancellation doesn't wait for long texts ahead of it. `handle` repeats it, in case its own was one."""
        if isinstance(command, Cancel):
            self._loop.cancel(id)

    def handle(self, id: int, command: Command) -> None:
        try:
            match command:
                case Generate(constraint=None):
                    self._generate(id, command, None)
                case Generate():
                    self._compiling.add(id)
                    self._compiler.submit(self._compile, id, command)
                case Cancel():
                    self._compiling.discard(id)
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

    def _compile(self, id: int, command: Generate) -> None:
        try:
            if id in self._compiling and command.constraint:
                self._generate(id, command, self._grammars.compile(command.constraint, command.markers))
            self._compiling.remove(id)
        except KeyError:  # it was cancelled meanwhile
            self._loop.cancel(id)
        except BaseException as error:  # a panic in llguidance is no Exception
            self._compiling.discard(id)
            self._emit(
                [(id, Failed(error if isinstance(error, Error) else EngineError(f"The grammar failed: {error}")))]
            )

    def _generate(self, id: int, command: Generate, grammar: Grammar | None) -> None:
        prompt = self._vocabulary.prompt(command.prompt) if isinstance(command.prompt, str) else command.prompt
        if not prompt:
            raise ArgumentError("The prompt is empty. Give at least one token to go on from.")
        if (length := len(prompt) + max(map(len, filter(None, command.made)), default=0)) >= self._max_length:
            raise ContextOverflowError(length, self._max_length)
        self._vocabulary.check([*prompt, *(token for token, _ in command.sampling.logit_bias)])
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
        return Answer(vocabulary.prompt(command.text))
    return Answer(
        vocabulary.tokenize(command.text, add_special=command.add_special, parse_special=command.parse_special)
    )
