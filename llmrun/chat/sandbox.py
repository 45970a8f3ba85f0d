"""jinja's sandbox, which keeps a template from Python's innards, with limits on its time and on what it builds."""

import contextvars
import functools
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from llmrun.errors import RunawayError

MOST_LENGTH = 2**26  # characters of a text, or of all that a list holds
MOST_SOURCE_LENGTH = 2**18

_MOST_BITS = 2**12
_ITEM_LENGTH = 8  # what an entry of a list takes
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "to_bytes")
_JOINING = ("replace", "join", "wordwrap", "translate")
_LISTING = ("list", "sort", "unique", "batch", "slice")  # of a text, these make an object of each character
_WIDTH = re.compile(r"%(?:\(\w*\))?[-+#0 ]*(?:\*|\d*\.?(?:\d{5}|\*))|\{[^{}]*:[^{}]*(?:\d{5}|\{)")
# These make no text of their argument, and loops use them on the whole conversation.
_HARMLESS = frozenset(
    "length count first last reverse default d items map select reject selectattr rejectattr attr".split()  # noqa: SIM905
)

_deadline = contextvars.ContextVar[float]("deadline")


class Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset("+ * ** %".split())  # noqa: SIM905

    def bounded(self, source: str) -> jinja2.Template:
        """For `render`. Call it once, when all filters have been added."""
        if len(source) > MOST_SOURCE_LENGTH:
            raise RunawayError(f"it has more than {MOST_SOURCE_LENGTH:,} characters")
        del self.globals["lipsum"]
        for name in self.filters.keys() - _HARMLESS:
            self.filters[name] = _checking(name, self.filters[name])
        self.filters |= {"_paced": _paced, "_joined": _joined, "_measured": _measured}
        self.optimized, self.finalize, self.concat = False, _measured, _joined  # type: ignore[method-assign]
        return self.from_string(_Guards().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        _check_time()
        if isinstance(text := getattr(getattr(function, "__wrapped__", function), "__self__", None), str | int | bytes):
            given = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
            _check_call(function.__name__, [text, *args, *given])
        result = super().call(context, function, *args, **keywords)
        if isinstance(grown := text if isinstance(text, list) else result, str | list):
            _check_length(len(grown))
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            if isinstance(left, str | list | tuple) and isinstance(right, str | list | tuple):
                _check_length((len(left) + len(right)) * (1 if isinstance(left, str) else _ITEM_LENGTH))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise RunawayError("it computes too large a number")
        elif operator == "%":
            _check_call("format", [left, right])
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _check_length(abs(left) * _length(right) if isinstance(left, int) else _length(left) * abs(right))
        return super().call_binop(context, operator, left, right)


def render(template: jinja2.Template, variables: Mapping[str, object], seconds: float) -> str:
    """The time is this thread's own, so that a busy machine fails no template."""
    _deadline.set(time.thread_time() + seconds)
    return template.render(variables)


class _Guards(NodeTransformer):
    """jinja has no hook for a loop's turn, nor for comparing and `~`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _through("_paced", node.iter)
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if not any(isinstance(each, nodes.Const) for each in (node.expr, node.ops[0].expr)):
            node.expr = _through("_measured", node.expr)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _through("_joined", nodes.Tuple(list(map(self.visit, node.nodes)), "load", lineno=node.lineno))


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _paced(items: Iterable[object]) -> Iterator[object]:
    for count, item in enumerate(items):
        if not count % 16:
            _check_time()
        yield item


def _measured(value: object) -> object:
    _check_length(_length(value))
    return value


def _joined(parts: Iterable[object]) -> str:
    texts, length = [], 0
    for part in parts:
        texts.append(text := part if isinstance(part, str) else str(_measured(part)))
        _check_length(length := length + len(text))
    return "".join(texts)


def _checking(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # jinja's own first argument

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        _check_call(name, [*args[skipped:], *keywords.values()])
        return function(*args, **keywords)

    return checked


def _check_call(name: str, arguments: list[Any]) -> None:
    """By the most that a function of that name could make of them."""
    if isinstance(first := arguments[0], str) and name in _LISTING:
        _check_length(len(first) * _ITEM_LENGTH * 8)
    if name == "list":  # which loops use on the whole conversation
        return
    lengths = list(map(_length, arguments))
    _check_length(sum(lengths))
    if name in _PADDING:
        widths = [abs(each) if isinstance(each, int) else _length(each) for each in arguments[1:]]
        places = first.count("\n") + first.count("\t") if isinstance(first, str) else lengths[0] // _ITEM_LENGTH
        _check_length(max(widths, default=0) * (1 + places))
    elif name == "replace" and len(arguments) > 2:
        _check_length(str(first).count(str(arguments[1])) * lengths[2])
    elif name in _JOINING and arguments[1:]:
        glue, items = sorted(arguments[:2], key=lambda each: not isinstance(each, str))
        _check_length(_length(glue) * (len(items) if hasattr(items, "__len__") else 1))
    elif name in ("format", "format_map") and isinstance(first, str):
        if _WIDTH.search(first):
            raise RunawayError("it pads a text to too great a width")
        _check_length((first.count("%") + first.count("{")) * sum(lengths[1:]))


def _length(value: object) -> int:
    """Roughly that of its text. A list may hold another many times over."""
    if isinstance(value, str | bytes):
        return len(value)
    total, left = 0, [value]
    while left and total <= MOST_LENGTH:
        if isinstance(each := left.pop(), str):
            total += len(each)
        elif isinstance(each, Namespace):
            left.append(object.__getattribute__(each, "_Namespace__attrs"))
        elif isinstance(each, dict | list | tuple | KeysView | ValuesView | ItemsView):
            _check_time()
            left += (*each, *each.values()) if isinstance(each, dict) else each
            total += _ITEM_LENGTH * len(each)
    return total


def _check_length(length: int) -> None:
    if length > MOST_LENGTH:
        raise RunawayError(f"it makes more than {MOST_LENGTH:,} characters")


def _check_time() -> None:
    if time.thread_time() > _deadline.get(float("inf")):
        raise RunawayError("it takes too long")
