"""What the servers are asked. Every lap has new text, and both servers get the same."""

import bisect
import functools
import pydoc_data.topics
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Every setting is spelt out, so that neither server's defaults matter. ignore_eos makes the work equal.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
# Those that both servers have, over more than the whole of any prompt here.
PENALTIES = {
    "repeat_penalty": 1.1,
    "repeat_last_n": 4096,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.8,
    "dry_penalty_last_n": 4096,
}

_FORMS = (
    "Explain {} to {}.",
    "Write a short story about {}, for {}.",
    "What should {1} know about {0}?",
    "Draft a letter about {} to {}.",
    "List common mistakes about {}, in words for {}.",
)
_SUBJECTS = (
    *("tides", "sourdough", "the printing press", "compound interest", "bird migration", "vaccines", "chess openings"),
    *("volcanoes", "the Silk Road", "solar panels", "jazz", "hash tables", "coral reefs", "sleep", "bridges", "maps"),
)
_READERS = ("a child", "a retired sailor", "a new colleague", "a sceptic", "a tourist", "a student", "a farmer")

CountTokens = Callable[[str], int]


def question(rng: random.Random, _: CountTokens) -> str:
    return rng.choice(_FORMS).format(rng.choice(_SUBJECTS), rng.choice(_READERS))


def document(tokens: int, rng: random.Random, count_tokens: CountTokens) -> str:
    """That many tokens of Python's language reference, which every installation has."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    start = rng.randrange(len(words) - 3000)

    def text(count: int) -> str:
        return " ".join(words[start : start + count]) + "\n\nSummarise the text above."

    return text(bisect.bisect_left(range(3000), tokens, key=lambda count: count_tokens(text(count))))


@dataclass(frozen=True)
class Workload:
    clients: int
    output_tokens: int
    prompt: Callable[[random.Random, CountTokens], str]

    def bodies(self, rng: random.Random, count_tokens: CountTokens, penalties: bool) -> list[dict[str, Any]]:
        return [
            {
                # A system prompt of its own keeps either server from reusing another request's.
                "messages": [
                    {"role": "system", "content": f"{rng.randrange(10**4)} is this chat's number. Be helpful."},
                    {"role": "user", "content": self.prompt(rng, count_tokens)},
                ],
                "max_tokens": self.output_tokens,
                "seed": rng.randrange(2**31),
                **SAMPLING,
                **(PENALTIES if penalties else {}),
            }
            for _ in range(self.clients)
        ]


WORKLOADS = {
    "chat": Workload(1, 96, question),
    "crowd": Workload(8, 48, question),
    "long": Workload(1, 32, functools.partial(document, 2000)),
    "prompt": Workload(1, 4, functools.partial(document, 482)),  # 512 with the chat template
}
