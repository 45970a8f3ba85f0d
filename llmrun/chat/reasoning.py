"""The markers around a model's reasoning. Many templates never print them, so they can't be found by rendering."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    sign: str = ""  # in a template that has it; by default `close`
    noise: tuple[str, ...] = ()  # markers between the parts of an answer

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def is_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.close) and not self.noise


_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = Reasoning(
    "<|channel|>analysis<|message|>",
    _NEXT_MESSAGE,
    "<|channel|>analysis",
    (_NEXT_MESSAGE, "<|end|>", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
)
_OTHERS = (
    HARMONY,
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    Reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    Reasoning("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Reasoning("to=self<|message|>", "<|eom|><|start|>assistant", "to=self"),
    Reasoning("<|think|>", "<|end|><|begin|>assistant", "<|begin|>assistant<|think|>"),
    Reasoning("<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_thinking|>", ("<|end_message|>",)),
)
_THINK_TAG = re.compile(r"</?((?:\w+[:|])?think(?::\w+)?)>")


def find_reasoning(text: str) -> Reasoning | None:
    """In what a template prints, followed by its source."""
    if known := next((each for each in _OTHERS if (each.sign or each.close) in text), None):
        return known
    return Reasoning(f"<{tag[1]}>", f"</{tag[1]}>") if (tag := _THINK_TAG.search(text)) else None
