"""Turns an `Embed` command into the tokens that an embedding or reranking model reads for each text."""

import re
import unicodedata

from llmrun.config.context_params import RANK
from llmrun.engine.pooling.embedding import PoolingRequest
from llmrun.engine.protocol import WRITES_NO_TEXT, Embed, Generate
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.native.vocabulary import Vocabulary
from llmrun.store.gguf_header import SECOND_SEGMENT, Header

_Frame = tuple[list[int], list[int]]  # the tokens before a text, and those after it


class PoolingInputs:
    """Prepares the work of `EmbeddingLoop`, on the input processor's threads."""

    def __init__(self, vocabulary: Vocabulary, header: Header, max_length: int) -> None:
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._is_reranker = header.pooling == RANK
        self._template = header.metadata.get("tokenizer.chat_template.rerank")
        # llama.cpp gives every token the first segment's embedding, but a cross-encoder was trained with the second's
        # on the text. So llmrun's conversion adds a second half to the vocabulary, which starts at this id.
        self._second_segment_offset = int(header.metadata.get(SECOND_SEGMENT, 0))
        lowercase = header.metadata.get("tokenizer.ggml.normalizer.lowercase", True)
        strips_accents = header.metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase)
        self._decomposes = header.metadata.get("tokenizer.ggml.model") == "bert" and strips_accents

    def prepare(self, id: int, command: Generate | Embed) -> PoolingRequest:
        """Returns the request with all its texts tokenised, or raises the error of the first that can't be read."""
        if isinstance(command, Generate):
            raise ArgumentError(WRITES_NO_TEXT)
        if self._is_reranker and command.query is None:
            raise ArgumentError("This model scores texts against a query. Use it to rerank, or load another.")
        if not self._is_reranker and command.query is not None:
            raise ArgumentError("This model makes vectors. Use it to embed, or load another.")
        frame = self._vocabulary.frame() if command.query is None else self._frame_with_query(command.query)
        texts = []
        for index, text in enumerate(command.texts):
            if isinstance(text, str):
                tokens = self._framed_tokens(index, text, frame, command.truncate)
            else:
                self._vocabulary.check(text)
                tokens = list(text[: self._max_length] if command.truncate else text)
            if len(tokens) > self._max_length:
                raise ContextOverflowError(len(tokens), self._max_length, index)
            if not tokens:
                raise ArgumentError(f"Text {index} has no tokens. Leave it out.")
            texts.append(tokens)
        return PoolingRequest(id, texts, command.normalize)

    def _framed_tokens(self, index: int, text: str, frame: _Frame, truncate: bool) -> list[int]:
        before, after = frame
        start = self._vocabulary.enough_of(text, self._max_length)
        tokens = self._plain_tokens(start)
        if len(start) < len(text) and not truncate:
            estimate = len(tokens) * len(text) // len(start)
            raise ContextOverflowError(estimate, self._max_length, index, is_exact=False)
        room = self._max_length - len(before) - len(after)
        if truncate and room > 0:
            tokens = tokens[:room]
        return before + [token + self._second_segment_offset for token in tokens + after]

    def _frame_with_query(self, query: str) -> _Frame:
        """Returns what stands before and after a text that is scored against the query."""
        query = self._vocabulary.enough_of(query, self._max_length)
        if not isinstance(self._template, str):
            before, after = self._vocabulary.frame()
            return before + self._plain_tokens(query) + self._vocabulary.between_texts, after
        sides: list[list[int]] = [[]]
        for part in re.split(r"(\{query\}|\{document\})", self._template):
            if part == "{document}":
                sides.append([])
            elif part == "{query}":
                sides[-1] += self._plain_tokens(query)
            else:
                sides[-1] += self._vocabulary.tokenize(part)
        return sides[0], sides[-1]

    def _plain_tokens(self, text: str) -> list[int]:
        """Tokenises a user's text, in which control tokens that are spelt out count as plain text."""
        if self._decomposes:  # llama.cpp's own decomposition leaves Hangul whole, and BERT then knows none of it
            text = unicodedata.normalize("NFD", text)
        return self._vocabulary.tokenize(text, parse_special=False)
