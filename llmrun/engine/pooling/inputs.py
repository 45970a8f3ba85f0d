"""The tokens that an embedding or reranking model reads for each text."""

import re
import unicodedata

from llmrun.config.context_params import RANK
from llmrun.engine.protocol import Embed
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.native.vocabulary import Vocabulary
from llmrun.store.gguf_header import SECOND_SEGMENT, Header


class PoolingInputs:
    def __init__(self, vocabulary: Vocabulary, header: Header, max_length: int) -> None:
        self.vocabulary, self._max_length, self._ranks = vocabulary, max_length, header.pooling == RANK
        self._template = header.metadata.get("tokenizer.chat_template.rerank")
        self._second_segment = int(header.metadata.get(SECOND_SEGMENT, 0))
        lowercase = header.metadata.get("tokenizer.ggml.normalizer.lowercase", True)
        strips_accents = header.metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase)
        self._decomposes = header.metadata.get("tokenizer.ggml.model") == "bert" and strips_accents

    def tokens_of(self, command: Embed) -> list[list[int]]:
        if self._ranks != (command.query is not None):
            does = "scores texts against a query" if self._ranks else "makes vectors"
            raise ArgumentError(
                f"This model {does}. Use it to {'rerank' if self._ranks else 'embed'}, or load another."
            )
        before, after = self.vocabulary.frame() if command.query is None else self._frame(command.query)
        room, passages = self._max_length - len(before) - len(after), list[list[int]]()
        for text in command.texts:
            if isinstance(text, str):
                tokens = self._plain(start := self.vocabulary.enough_of(text, self._max_length))
                if len(start) < len(text) and not command.truncate:
                    raise ContextOverflowError(
                        len(tokens) * len(text) // len(start), self._max_length, len(passages), False
                    )
                kept = tokens[:room] if command.truncate and room > 0 else tokens
                passage = [*before, *(each + self._second_segment for each in (*kept, *after))]
            else:
                self.vocabulary.check(text)
                passage = list(text[: self._max_length] if command.truncate else text)
            if len(passage) > self._max_length:
                raise ContextOverflowError(len(passage), self._max_length, len(passages))
            if not passage:
                raise ArgumentError(f"Text {len(passages)} has no tokens. Leave it out.")
            passages.append(passage)
        return passages

    def _frame(self, query: str) -> tuple[list[int], list[int]]:
        """What stands before and after a text that is scored."""
        query = self.vocabulary.enough_of(query, self._max_length)
        if not isinstance(self._template, str):
            start, end = self.vocabulary.frame()
            return [*start, *self._plain(query), *self.vocabulary.between_texts], end
        sides: list[list[int]] = [[]]
        for part in re.split(r"(\{query\}|\{document\})", self._template):
            if part == "{document}":
                sides.append([])
            else:
                sides[-1] += self._plain(query) if part == "{query}" else self.vocabulary.tokenize(part)
        return sides[0], sides[-1]

    def _plain(self, text: str) -> list[int]:
        # llama.cpp's own decomposition leaves Hangul whole, and BERT then knows none of it.
        text = unicodedata.normalize("NFD", text) if self._decomposes else text
        return self.vocabulary.tokenize(text, parse_special=False)
