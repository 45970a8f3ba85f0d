"""Makes the requests of the benchmarks. Every lap has new text, and all servers get the same."""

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
    "logit_bias": {"0": -100, "2": -100},  # SmolLM2's end tokens, since llama-cpp-python has no ignore_eos
}
# These are the penalties that both servers have. Their windows are longer than any prompt here.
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

_MAX_DOCUMENT_WORDS = 3000
_MIN_EDIT_SIMILARITY = 0.8

CountTokens = Callable[[str], int]  # callers whose prompts have no set length pass `len`


def question(rng: random.Random, _: CountTokens) -> str:
    """Returns a short request for prose."""
    return rng.choice(_FORMS).format(rng.choice(_SUBJECTS), rng.choice(_READERS))


def document(tokens: int, rng: random.Random, count_tokens: CountTokens) -> str:
    """Returns a prompt of about that many tokens, from Python's language reference, which every installation has."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    start = rng.randrange(len(words) - _MAX_DOCUMENT_WORDS)

    def text(count: int) -> str:
        return " ".join(words[start : start + count]) + "\n\nSummarise the text above."

    word_count = bisect.bisect_left(range(_MAX_DOCUMENT_WORDS), tokens, key=lambda count: count_tokens(text(count)))
    return text(word_count)


def shared_system_prompt(rng: random.Random, count_tokens: CountTokens) -> list[dict[str, Any]]:
    """Returns eight requests that share a new system prompt of 900 tokens."""
    system = message("system", f"{rng.randrange(10**6)} is this chat's number. {document(890, rng, count_tokens)}")
    return [body([system, message("user", question(rng, count_tokens))], 64, rng) for _ in range(8)]


def code_edit(
    rng: random.Random, count_tokens: CountTokens, shortest: int = 200, longest: int = 350
) -> list[dict[str, Any]]:
    """Returns a request for a small change to a function of `shortest` to `longest` tokens from Python's library.

    It is greedy, so that all servers write nearly the same reply.
    """
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    while True:
        source = rng.choice(files).read_text(encoding="utf-8")
        nodes = ast.walk(ast.parse(source))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and len(node.args.args) > 1]
        if not functions:
            continue
        function = rng.choice(functions)
        code = textwrap.dedent(ast.get_source_segment(source, function, padded=True) or "")
        # Counting tokens takes a request, so rule most functions out by characters.
        if not 3.5 * shortest < len(code) < 5.7 * longest:
            continue
        tokens = count_tokens(code)
        if shortest <= tokens <= longest:
            task = rng.choice(_EDITS).format(function.args.args[-1].arg)
            prompt = f"```python\n{code}\n```\n\n{task} Reply with the whole function, and change nothing else."
            return [body([message("user", prompt)], tokens, rng) | {"temperature": 0}]


def is_edit(prompt: str, reply: str) -> bool:
    """Returns whether the reply gives back most of the prompt's code.

    Small models often write something else. That would measure prose, and differ from server to server.
    """
    code = prompt.split("```")[1]
    return difflib.SequenceMatcher(None, code.split(), reply.split(), autojunk=False).ratio() > _MIN_EDIT_SIMILARITY


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def body(messages: list[dict[str, str]], max_tokens: int, rng: random.Random) -> dict[str, Any]:
    return {"messages": messages, "max_tokens": max_tokens, "seed": rng.randrange(2**31), **SAMPLING}


@dataclass(frozen=True)
class Workload:
    """Describes a lap in which each client sends one unrelated chat request."""

    clients: int
    output_tokens: int
    prompt: Callable[[random.Random, CountTokens], str]

    def bodies(self, rng: random.Random, count_tokens: CountTokens, *, penalties: bool) -> list[dict[str, Any]]:
        """Returns a new request for each client."""

        def request() -> dict[str, Any]:
            # A system prompt of its own keeps every server from reusing another request's.
            system = message("system", f"{rng.randrange(10**4)} is this chat's number. Be helpful.")
            plain = body([system, message("user", self.prompt(rng, count_tokens))], self.output_tokens, rng)
            return plain | PENALTIES if penalties else plain

        return [request() for _ in range(self.clients)]


WORKLOADS = {
    "chat": Workload(clients=1, output_tokens=96, prompt=question),
    "crowd": Workload(clients=8, output_tokens=48, prompt=question),
    "long": Workload(clients=1, output_tokens=32, prompt=functools.partial(document, 2000)),
    "turn": Workload(clients=1, output_tokens=256, prompt=functools.partial(document, 2000)),
    "prompt": Workload(clients=1, output_tokens=4, prompt=functools.partial(document, 482)),  # 512 with the template
}
