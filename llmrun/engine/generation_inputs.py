"""Turns a `Generate` command into its choices: it tokenises and checks the prompt, and compiles the grammar."""

from collections.abc import Sequence

from llmrun.engine.infill import InfillPrompts
from llmrun.engine.output_buffer import Emit
from llmrun.engine.protocol import Accepted, Embed, Generate
from llmrun.engine.request import Request
from llmrun.engine.sample.grammar_compiler import GrammarCompiler
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.native.vocabulary import Vocabulary


class GenerationInputs:
    """Prepares the work of `EngineCore`, on the input processor's threads."""

    def __init__(self, vocabulary: Vocabulary, max_length: int, emit: Emit) -> None:
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._emit = emit
        self._grammars = GrammarCompiler(vocabulary)
        self._infill_prompts = InfillPrompts(vocabulary, max_length)

    def prepare(self, id: int, command: Generate | Embed) -> Sequence[Request]:
        """Returns the choices that have not finished yet, after telling the parent that the request is accepted."""
        if isinstance(command, Embed):
            raise ArgumentError("This model writes text. For vectors or scores, load one that is made for that.")
        prompt = self._tokens_of(command)
        self._check(prompt, command)
        grammar = self._grammars.compile(command.constraint, command.markers) if command.constraint else None
        choices = []
        for choice in range(command.sampling.n):
            if command.made and command.made[choice] is None:
                continue
            matcher = grammar.copy() if grammar else None
            choices.append(Request(id, choice, command, prompt, self._vocabulary, self._max_length, matcher))
        self._emit([(id, Accepted(len(prompt)))])
        return choices

    def _tokens_of(self, command: Generate) -> Sequence[int]:
        prompt = command.prompt
        if not isinstance(prompt, str):
            return prompt
        if command.infill:
            return self._infill_prompts.tokens(prompt, command.infill, command.sampling.max_tokens)
        start = self._vocabulary.enough_of(prompt, self._max_length)
        tokens = self._vocabulary.prompt(start)
        if len(start) < len(prompt):
            estimate = len(tokens) * len(prompt) // len(start)
            raise ContextOverflowError(estimate, self._max_length, is_exact=False)
        return tokens

    def _check(self, prompt: Sequence[int], command: Generate) -> None:
        if not prompt:
            raise ArgumentError("The prompt is empty. Give at least one token to go on from.")
        longest_reply = max((len(drawn) for drawn in command.made if drawn), default=0)
        length = len(prompt) + longest_reply
        if length >= self._max_length:
            raise ContextOverflowError(length, self._max_length)
        self._vocabulary.check(prompt)
        self._vocabulary.check([token for token, _ in command.sampling.logit_bias])
