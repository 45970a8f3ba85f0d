"""Lists the markers around models' reasoning. Many templates never print them, so rendering can't find them."""

import re
from dataclasses import dataclass, replace

_MAX_TAG_LENGTH = 64


@dataclass(frozen=True)
class ReasoningFormat:
    """Holds the markers that open and close one family's reasoning."""

    open: str
    close: str
    signature: str = ""  # a text by which a template of this family is known; by default `close`
    ignored_markers: tuple[str, ...] = ()  # markers between the parts of an answer
    reopens: bool = False  # a reply is several messages, and any of them may be reasoning

    def for_prompt(self, prompt: str) -> "ReasoningFormat":
        """Returns the format with the tags that the prompt has opened, where each effort has its own."""
        opened = re.search(rf"<({re.escape(self.open.strip('<>'))}_\w+)>\s*$", prompt[-_MAX_TAG_LENGTH:])
        return replace(self, open=f"<{opened[1]}>", close=f"</{opened[1]}>") if opened else self

    def is_open_after(self, prompt: str) -> bool:
        """Returns whether a reply to this prompt starts inside its reasoning."""
        return prompt.rstrip().endswith(self.open)

    def is_closed_after(self, prompt: str) -> bool:
        """Returns whether the prompt has ended the reasoning, so that the reply can have none.

        Where a reply has several messages, as in Harmony, the closing marker only begins the next, which may be
        reasoning too.
        """
        return prompt.rstrip().endswith(self.close) and not self.reopens


_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    _NEXT_MESSAGE,
    signature="<|channel|>analysis",
    ignored_markers=(
        _NEXT_MESSAGE,
        "<|end|>",
        "<|channel|>commentary",  # gpt-oss-20b sometimes writes this before the real channel
        "<|channel|>commentary<|message|>",
        *(f"<|channel|>final{each}<|message|>" for each in ("", " json", "<|constrain|>json", " <|constrain|>json")),
    ),
    reopens=True,
)
_KNOWN_FORMATS = (
    HARMONY,
    ReasoningFormat("[THINK]", "[/THINK]"),
    # Gemma 4 sometimes ends an answer with an empty thought, or with the end of one.
    ReasoningFormat("<|channel>thought", "<channel|>", ignored_markers=("<|channel>thought\n<channel|>", "<channel|>")),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ignored_markers=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        signature="to=self",
        ignored_markers=("<|eom|><|start|>assistant",),
        reopens=True,
    ),
    ReasoningFormat("<|think|>", "<|end|><|begin|>assistant", signature="<|begin|>assistant<|think|>", reopens=True),
    ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        signature="<|content_thinking|>",
        ignored_markers=(
            "<|end_message|><|message_model|>",
            "<|end_message|>",
            "<|message_model|>",
            "<|content_text|>",
        ),
        reopens=True,
    ),
)
_THINK_TAG = re.compile(r"</?((?:\w+[:|])?think(?::\w+)?)>")


def find_reasoning(text: str) -> ReasoningFormat | None:
    """Returns the format whose markers occur in the text, which is what a template prints followed by its source."""
    for known in _KNOWN_FORMATS:
        if (known.signature or known.close) in text:
            return known
    if tag := _THINK_TAG.search(text):
        return ReasoningFormat(f"<{tag[1]}>", f"</{tag[1]}>")
    return None
