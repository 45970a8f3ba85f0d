"""Holds a reply to a grammar, with llguidance."""

import functools
import itertools
import json
import re
import time
from collections.abc import Callable, Sequence

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from llmrun.engine.tokenizer import Tokenizer
from llmrun.errors import ArgumentError
from llmrun.types.batch import Logits
from llmrun.types.constraints import ON_ONE_LINE, Constraint, ResponseFormat

_LIMITS = llguidance.LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
# Quick calls into C hand the interpreter's lock back and take it again before the decode thread can wake.
_PIECES_AT_A_TIME = 256
_SPECIAL = b"\xff"  # before the bytes of a token that is no text


class Grammar:
    """One choice's place in its grammar. It sees the text that the parent will see."""

    def __init__(self, matcher: llguidance.LLMatcher, unseen: frozenset[int]) -> None:
        self._matcher, self._unseen = matcher, unseen
        self._forced: list[int] | None = None
        self._has_hidden = False  # the last token. One may pass, such as Llama's before a call, but no run of them.

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._unseen)

    @property
    def forced(self) -> Sequence[int]:
        """The next tokens, as far as they leave no choice."""
        if self._forced is None:
            # A text may spell a control token that would be hidden. It must then be written in smaller ones.
            tokens = self._matcher.compute_ff_tokens()
            self._forced = list(itertools.takewhile(lambda each: each not in self._unseen, tokens))
        return self._forced

    def choose(self, logits: Logits, draw: Callable[[Logits], int]) -> int:
        """Most draws are allowed as they are, and checking one is far quicker than checking the whole vocabulary."""
        if self.forced:
            return self.forced[0]
        token = draw(logits)
        if not self._has_hidden if token in self._unseen else self._matcher.validate_tokens([token]):
            return token
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        banned = ~np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        banned[list(self._unseen)] = True
        if banned.all():  # the mask has nothing but the token that it would force
            banned = np.array([not self._matcher.validate_tokens([each]) for each in range(len(logits))])
            banned[list(self._unseen)] = True
        np.putmask(logits, banned, -np.inf)
        return draw(logits)

    def accept(self, token: int) -> None:
        self._has_hidden = token in self._unseen
        if token not in self._unseen:
            forced, self._forced = self._forced, None
            self._matcher.consume_token(token)
            self._check()
            if forced and forced[1:] and forced[0] == token:
                self._forced = forced[1:]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ArgumentError(f"The grammar failed in mid-reply: {_brief(self._matcher.get_error())}. Simplify it.")


class Grammars:
    """Compiles them, on one thread that is not the decode loop's."""

    def __init__(self, vocabulary: Tokenizer) -> None:
        self._vocabulary = vocabulary
        self.compile = functools.lru_cache(16)(self._compile)  # an agent sends the same tools each time

    def _compile(self, constraint: Constraint, markers: tuple[str, ...]) -> Grammar:
        if not self._vocabulary.end_tokens:
            raise ArgumentError("This model has no end token, so it can't follow a schema, a grammar or tools.")
        answer, grammars = constraint.answer, [{"lark_grammar": constraint.lark}]
        whole = json.dumps({"grammars": [*grammars, {"name": "answer", **_grammar(answer)}] if answer else grammars})
        matcher = llguidance.LLMatcher(self._tokenizer, whole, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            what = f"The {answer.kind}" if answer else "A tool's schema"
            raise ArgumentError(f"{what} can't be enforced: {_brief(matcher.get_error())}. Correct or remove that.")
        vocabulary = self._vocabulary
        unseen = (id for id, data in self._controls if not is_marker(data, markers))
        return Grammar(matcher, frozenset(unseen) - vocabulary.end_tokens)

    @functools.cached_property
    def _controls(self) -> list[tuple[int, bytes]]:
        pieces = map(self._vocabulary.piece, range(self._vocabulary.size))
        return [(id, data) for id, (data, is_control) in enumerate(pieces) if is_control]

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        # Slices speed up masks, which are rare here, and take the interpreter's lock for most of the set-up.
        wrapper, ends = llguidance.TokenizerWrapper(_Tokens(self._vocabulary)), sorted(self._vocabulary.end_tokens)
        return llguidance.LLTokenizer(wrapper, eos_token=ends, slices=[])


def is_marker(data: bytes, markers: Sequence[str]) -> bool:
    text = data.decode(errors="replace")
    return bool(text) and any(text in each for each in markers)


class _Tokens:
    """Control tokens are text here, since a template doesn't say which of its markers are tokens."""

    bos_token_id = None

    def __init__(self, vocabulary: Tokenizer) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, min(vocabulary.end_tokens)
        self.tokens = []
        for id in range(vocabulary.size):
            self.tokens.append(_SPECIAL * (id in vocabulary.end_tokens) + vocabulary.piece(id)[0])
            if not id % _PIECES_AT_A_TIME:
                time.sleep(0.001)
        self._ids = {data: id for id, data in enumerate(self.tokens)}

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.tokenize(data.decode(errors="replace"))
        if b"".join(self.tokens[each] for each in tokens) == data:
            return tokens
        # SentencePiece puts a space in front. The longest matches are nearly always its own choice.
        tokens, at = [], 0
        while length := next((n for n in range(min(64, len(data) - at), 0, -1) if data[at : at + n] in self._ids), 0):
            tokens.append(self._ids[data[at : (at := at + length)]])
        return tokens


def _grammar(answer: ResponseFormat) -> dict[str, object]:
    if answer.kind == "schema":
        return {"json_schema": json.loads(answer.source) | {"x-guidance": ON_ONE_LINE}}
    if answer.kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(answer.source)}/"}
    try:
        return {"lark_grammar": gbnf_to_lark(answer.source)}
    except Exception as error:  # it raises plain ones
        raise ArgumentError(f"The grammar is not GBNF: {_brief(str(error))}. Correct it.") from None


def _brief(error: str) -> str:
    """Without the listing of the grammar, which is mostly ours."""
    lines = (line for line in error.splitlines() if not re.match(r"\s*(\d+ )?\|", line))
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines)).split())[:400].rstrip(".")
