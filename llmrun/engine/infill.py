"""Lays out a fill-in-the-middle (FIM) prompt, token for token as llama-server's `format_prompt_infill` does:

    REPO myproject  SEP name  text  ...  SEP filename  BOS  PREFIX prefix line  SUFFIX suffix  MIDDLE

What changes least comes first, so that the prefix cache keeps it from one keystroke to the next. llama-server cuts the
code to the size of a batch. Here nothing is cut while it fits the context.
"""

from llmrun.engine.protocol import Infill
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.native.vocabulary import Vocabulary

_REPOSITORY_NAME = "myproject"
_FILE_NAME = "filename"  # of the file that is being edited
_PLAIN_SEPARATOR = "\n\n--- snippet ---\n\n"  # before each other file, where the model has no token for that

_REPLY_PARTS = 4  # a prompt that is cut leaves at most one of so many parts of the context to the reply
_SUFFIX_PARTS = 4  # and the suffix is sure of one of so many parts of the room for code
_CUT_PARTS = 16  # the prefix loses its start in steps of one such part, so that its cells stay cached in between


class InfillPrompts:
    """Makes one model's FIM prompts. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, max_length: int) -> None:
        self._vocabulary = vocabulary
        self._max_length = max_length

    def tokens(self, prefix: str, infill: Infill, max_tokens: int | None) -> list[int]:
        """Returns the prompt. One that may not be cut can be too long for the context, which the caller checks."""
        fim = self._vocabulary.fim
        if fim.prefix is None or fim.suffix is None or fim.middle is None:
            raise ArgumentError(
                "This model can't fill in the middle: its vocabulary has no FIM tokens. Leave out the suffix, or load "
                "a model that is made for code completion, such as Qwen2.5-Coder."
            )
        head = [] if fim.repository is None else [fim.repository, *self._text(f"{_REPOSITORY_NAME}\n")]
        opening = [] if fim.separator is None else self._file_header(_FILE_NAME)
        opening += [*self._vocabulary.bos, fim.prefix]
        closing_length = len((fim.suffix, fim.middle))

        reply_room = self._max_length // _REPLY_PARTS
        if max_tokens is not None:
            reply_room = min(reply_room, max(1, max_tokens))
        room = max(0, self._max_length - reply_room - len(head) - len(opening) - closing_length)

        if infill.truncates:
            before, after = _cut(self._end_of(prefix) + self._end_of(infill.line), self._start_of(infill.suffix), room)
        else:
            before = self._whole(prefix) + self._whole(infill.line)
            after = self._whole(infill.suffix)
        files = self._last_files(infill, room - len(before) - len(after))
        return [*head, *files, *opening, *before, fim.suffix, *after, fim.middle]

    def _last_files(self, infill: Infill, room: int) -> list[int]:
        """Returns as many of the last files as fit whole. An editor sends the most recent last."""
        tokens: list[int] = []
        for name, text in reversed(infill.files):
            file = self._file_header(name) + self._start_of(text)
            if len(file) + len(tokens) > room:
                break
            tokens[:0] = file
        return tokens

    def _file_header(self, name: str) -> list[int]:
        separator = self._vocabulary.fim.separator
        return self._text(_PLAIN_SEPARATOR) if separator is None else [separator, *self._start_of(f"{name}\n")]

    def _whole(self, text: str) -> list[int]:
        start = self._vocabulary.enough_of(text, self._max_length)
        tokens = self._text(start)
        if len(start) < len(text):
            raise ContextOverflowError(len(tokens) * len(text) // len(start), self._max_length, is_exact=False)
        return tokens

    def _start_of(self, text: str) -> list[int]:
        """Returns the text's tokens, or for a huge one those of a start that is longer than the context."""
        return self._text(self._vocabulary.enough_of(text, self._max_length))

    def _end_of(self, text: str) -> list[int]:
        """Returns the text's tokens, or for a huge one those of an end as long as `_start_of` would take."""
        length = len(self._vocabulary.enough_of(text, self._max_length))
        return self._text(text[len(text) - length :])

    def _text(self, text: str) -> list[int]:
        """Code may well mention a control token or a FIM token, so none is read in it."""
        tokens = self._vocabulary.tokenize(text, parse_special=False)
        # llama.cpp still reads those that a GGUF types as user-defined.
        spelt = {token: self._spelt_out(token) for token in self._vocabulary.fim if token in tokens}
        return [each for token in tokens for each in spelt.get(token, (token,))] if spelt else tokens

    def _spelt_out(self, token: int) -> list[int]:
        text = self._vocabulary.piece(token)[0].decode(errors="replace")
        return [each for part in (text[:1], text[1:]) for each in self._vocabulary.tokenize(part, parse_special=False)]


def _cut(before: list[int], after: list[int], room: int) -> tuple[list[int], list[int]]:
    """Keeps the tokens nearest to the cursor, and no more in all than there is room for."""
    after = after[: max(room // _SUFFIX_PARTS, room - len(before))]
    excess = max(0, len(before) + len(after) - room)
    step = max(1, room // _CUT_PARTS)
    return before[excess + -excess % step :], after
