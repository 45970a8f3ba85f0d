"""What the servers are asked. Every lap has new text, and all servers get the same."""

import ast
import bisect
import difflib
import functools
import pydoc_data.topics
import random
import sysconfig
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Every setting is spelt out, so that neither server's defaults matter. ignore_eos makes the work equal.
SAMPLING: dict[str, Any] = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "ignore_eos": True,
    "repeat_penalty": 1.0,
}
SAMPLING["logit_bias"] = {"0": -100, "2": -100}  # SmolLM2's end tokens, since llama-cpp-python has no ignore_eos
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
_EDITS = (
    "Rename the argument `{}` to `given`.",
    "Add a type annotation for the argument `{}`.",
    "Make it raise a ValueError if `{}` is None.",
    "Log the value of `{}` at the start.",
)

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


def shared_system_prompt(rng: random.Random, count_tokens: CountTokens) -> list[dict[str, Any]]:
    """Eight questions behind one of 900 tokens."""
    system = message("system", f"{rng.randrange(10**6)} is this chat's number. {document(890, rng, count_tokens)}")
    return [body([system, message("user", question(rng, count_tokens))], 64, rng) for _ in range(8)]


def code_edit(rng: random.Random, count_tokens: CountTokens) -> list[dict[str, Any]]:
    """Of a function from Python's library. It is greedy, so that all servers write nearly the same."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    while True:
        source = rng.choice(files).read_text(encoding="utf-8")
        functions = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)]
        if not (functions := [each for each in functions if len(each.args.args) > 1]):
            continue
        function = rng.choice(functions)
        code = textwrap.dedent(ast.get_source_segment(source, function, padded=True) or "")
        if 700 < len(code) < 2000 and 200 <= (tokens := count_tokens(code)) <= 350:
            task = rng.choice(_EDITS).format(function.args.args[-1].arg)
            prompt = f"```python\n{code}\n```\n\n{task} Reply with the whole function, and change nothing else."
            return [body([message("user", prompt)], tokens, rng) | {"temperature": 0}]


def is_edit(prompt: str, reply: str) -> bool:
    """Small models often write something else, which is then prose, and differs from server to server."""
    return difflib.SequenceMatcher(None, prompt.split("```")[1].split(), reply.split(), autojunk=False).ratio() > 0.8


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def body(messages: list[dict[str, str]], max_tokens: int, rng: random.Random) -> dict[str, Any]:
    return {"messages": messages, "max_tokens": max_tokens, "seed": rng.randrange(2**31), **SAMPLING}


@dataclass(frozen=True)
class Workload:
    clients: int
    output_tokens: int
    prompt: Callable[[random.Random, CountTokens], str]

    def bodies(self, rng: random.Random, count_tokens: CountTokens, penalties: bool) -> list[dict[str, Any]]:
        def request() -> dict[str, Any]:
            # A system prompt of its own keeps every server from reusing another request's.
            system = message("system", f"{rng.randrange(10**4)} is this chat's number. Be helpful.")
            plain = body([system, message("user", self.prompt(rng, count_tokens))], self.output_tokens, rng)
            return plain | PENALTIES if penalties else plain

        return [request() for _ in range(self.clients)]


WORKLOADS = {
    "chat": Workload(1, 96, question),
    "crowd": Workload(8, 48, question),
    "long": Workload(1, 32, functools.partial(document, 2000)),
    "prompt": Workload(1, 4, functools.partial(document, 482)),  # 512 with the chat template
}
