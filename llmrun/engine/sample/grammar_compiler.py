"""Compiles a request's constraint, such as a schema, a regex, GBNF or the format of tool calls, with llguidance."""

import functools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from llmrun.engine.sample.grammar_matcher import GrammarMatcher, RedrawTokens, brief_error, is_marker
from llmrun.engine.tokenizer import Tokenizer
from llmrun.errors import ArgumentError
from llmrun.types.constraints import ON_ONE_LINE, Constraint, ResponseFormat

_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,  # each key of an object that may come next takes an item or two
    step_lexer_fuel=4_000_000,  # where a call has no marker, a mask follows a few lexemes for each of the tools
    verbose_errors=False,
    precompute_large_lexemes=False,
)
# llguidance follows references by recursion, and a chain of a thousand overflows a usual stack, which ends the process.
# This is the most that Windows allows. Only the pages that are used take memory.
_STACK_BYTES = 255 * 2**20
_CACHED_GRAMMARS = 16  # an agent sends the same tools each time
_SPECIAL_PREFIX = b"\xff"  # llguidance takes a token that starts with this byte for one that is no text
_LONGEST_PIECE_BYTES = 64
# Quick calls into C hand the interpreter's lock back and take it again before the decode thread can wake. So reading
# the vocabulary sleeps after this many.
_PIECES_AT_A_TIME = 256


class GrammarCompiler:
    """Compiles grammars for one vocabulary, on one thread. That is not the decode thread, since set-up takes seconds.

    `compile` returns a matcher that it keeps for later requests, so each choice must take a `copy`.
    """

    def __init__(self, vocabulary: Tokenizer) -> None:
        self._vocabulary = vocabulary
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_on_deep_stack)

    def _compile_on_deep_stack(self, constraint: Constraint, markers: tuple[str, ...]) -> GrammarMatcher:
        with ThreadPoolExecutor(1, "llmrun_llguidance") as thread:
            usual_bytes = threading.stack_size(_STACK_BYTES)  # which holds for all threads that start from now on
            try:
                compiling = thread.submit(self._compile, constraint, markers)
            finally:
                threading.stack_size(usual_bytes)
            return compiling.result()

    def _compile(self, constraint: Constraint, markers: tuple[str, ...]) -> GrammarMatcher:
        if not self._vocabulary.end_tokens:
            raise ArgumentError("This model has no end token, so it can't follow a schema, a grammar or tools.")
        matcher = self._loosened_matcher(constraint)
        if matcher.is_error():
            what = f"The {constraint.answer.kind}" if constraint.answer else "A tool's schema"
            reason = brief_error(matcher.get_error())
            raise ArgumentError(f"{what} can't be enforced: {reason}. Correct or remove that.")
        usual = self._loosened_matcher(constraint.usual) if constraint.usual else None
        hidden = frozenset(token for token, data in self._control_tokens if not is_marker(data, markers))
        ends = self._vocabulary.end_tokens
        redraw_tokens = RedrawTokens(self._space_tokens, [] if constraint.has_text else list(ends)) if usual else None
        return GrammarMatcher(matcher, hidden - ends, usual, redraw_tokens)

    def _loosened_matcher(self, constraint: Constraint) -> llguidance.LLMatcher:
        """Returns the constraint's matcher, with a fallback in place of each rule that doesn't compile."""
        lark = constraint.lark
        matcher = self._matcher(lark, constraint.answer)
        if not (matcher.is_error() and constraint.fallbacks):
            return matcher
        for name, definition, replacement in constraint.fallbacks:
            if self._matcher(f"start: {name}\n{definition}").is_error():
                lark = lark.replace(f"\n{definition}", f"\n{replacement}")
        return self._matcher(lark, constraint.answer)

    def _matcher(self, lark: str, answer: ResponseFormat | None = None) -> llguidance.LLMatcher:
        grammars: list[dict[str, object]] = [{"lark_grammar": lark}]
        if answer:
            grammars.append({"name": "answer", **_grammar_of(answer)})
        return llguidance.LLMatcher(self._tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)

    @functools.cached_property
    def _control_tokens(self) -> list[tuple[int, bytes]]:
        pieces = map(self._vocabulary.piece, range(self._vocabulary.size))
        return [(token, data) for token, (data, is_control) in enumerate(pieces) if is_control]

    @functools.cached_property
    def _space_tokens(self) -> list[int]:
        return [token for token, data in enumerate(self._adapter.tokens) if data.isspace()]

    @functools.cached_property
    def _adapter(self) -> "_TokenizerAdapter":
        return _TokenizerAdapter(self._vocabulary)

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(self._adapter)
        # Slices speed up masks, which are rare here, and take the interpreter's lock for most of the set-up.
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._vocabulary.end_tokens), slices=[])


class _TokenizerAdapter:
    """Presents a vocabulary as llguidance's `TokenizerWrapper` wants it.

    Control tokens but the end tokens are text here, since a template doesn't say which of its markers are tokens.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Tokenizer) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens: list[bytes] = []
        for token in range(vocabulary.size):
            data = vocabulary.piece(token)[0]
            self.tokens.append(_SPECIAL_PREFIX + data if token in vocabulary.end_tokens else data)
            if token % _PIECES_AT_A_TIME == 0:
                time.sleep(0.001)
        self._token_of = {data: token for token, data in enumerate(self.tokens)}

    def __call__(self, data: bytes) -> list[int]:
        """Returns tokens that spell exactly these bytes."""
        tokens = self._vocabulary.tokenize(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        # SentencePiece puts a space in front. The longest matches are nearly always its own choice.
        tokens = []
        start = 0
        while piece := self._longest_piece(data[start : start + _LONGEST_PIECE_BYTES]):
            tokens.append(self._token_of[piece])
            start += len(piece)
        return tokens

    def _longest_piece(self, data: bytes) -> bytes:
        """Returns the longest start of the bytes that is a token, which may be empty."""
        while data and data not in self._token_of:
            data = data[:-1]
        return data


def _grammar_of(answer: ResponseFormat) -> dict[str, object]:
    if answer.kind == "schema":
        return {"json_schema": json.loads(answer.source) | {"x-guidance": ON_ONE_LINE}}
    if answer.kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(answer.source)}/"}
    try:
        return {"lark_grammar": gbnf_to_lark(answer.source)}
    except Exception as error:  # it raises plain ones
        raise ArgumentError(f"The grammar is not GBNF: {brief_error(str(error))}. Correct it.") from None
