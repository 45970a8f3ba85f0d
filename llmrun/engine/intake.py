"""Reads the parent's commands, and does off the decode thread all that can be: tokenising, checking, setting up."""

from llmrun.engine.controls import Controls
from llmrun.engine.loop import Loop
from llmrun.engine.outbox import Emit
from llmrun.engine.protocol import Accepted, Answer, Cancel, Command, Detokenize, Failed, Generate, Tokenize
from llmrun.engine.request import Request
from llmrun.errors import ArgumentError, ContextOverflowError, Error
from llmrun.native.vocabulary import Vocabulary


class Intake:
    def __init__(self, loop: Loop, controls: Controls, vocabulary: Vocabulary, max_length: int, emit: Emit) -> None:
        self._loop, self._vocabulary, self._max_length, self._emit = loop, vocabulary, max_length, emit
        self._controls = controls

    def hurry(self, id: int, command: Command) -> None:
        """A cancellation doesn't wait for long texts ahead of it. `handle` repeats it, in case its own was one."""
        if isinstance(command, Cancel):
            self._loop.cancel(id)

    def handle(self, id: int, command: Command) -> None:
        try:
            match command:
                case Generate():
                    self._generate(id, command)
                case Cancel():
                    self._loop.cancel(id)
                case Tokenize(text, as_prompt=True):
                    self._emit([(id, Answer(self._vocabulary.prompt(text)))])
                case Tokenize(text, add_special, parse_special):
                    tokens = self._vocabulary.tokenize(text, add_special=add_special, parse_special=parse_special)
                    self._emit([(id, Answer(tokens))])
                case Detokenize():
                    self._emit([(id, Answer(self._vocabulary.detokenize(command.tokens)))])
                case _:
                    self._loop.call(id, lambda: self._controls.carry_out(command))
        except Error as error:
            self._emit([(id, Failed(error))])

    def _generate(self, id: int, command: Generate) -> None:
        prompt = self._vocabulary.prompt(command.prompt) if isinstance(command.prompt, str) else command.prompt
        if not prompt:
            raise ArgumentError("The prompt is empty. Give at least one token to go on from.")
        if (length := len(prompt) + max(map(len, filter(None, command.made)), default=0)) >= self._max_length:
            raise ContextOverflowError(length, self._max_length)
        self._vocabulary.check([*prompt, *(token for token, _ in command.sampling.logit_bias)])
        choices = [
            Request(id, choice, command, prompt, self._vocabulary, self._max_length)
            for choice in range(command.sampling.n)
            if not command.made or command.made[choice] is not None
        ]
        self._emit([(id, Accepted(len(prompt)))])
        self._loop.submit(choices)
