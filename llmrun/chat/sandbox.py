"""Adds limits on time and on the size of values to jinja's sandbox, which only hides Python's internals.

The limits stop loops and the known ways to build a vast value, before it is built. They are not a process boundary: a
template runs in the user's process.
"""

import contextvars
import functools
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sized, ValuesView
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from llmrun.errors import RunawayError

MAX_LENGTH = 2**26  # characters of a text, or of all that a list holds
MAX_SOURCE_LENGTH = 2**18

_MAX_INTEGER_BITS = 2**12
_ITEM_LENGTH = 8  # what an entry of a list takes
_STRING_OBJECT_LENGTH = 64  # what a short text takes as a string object in a list
_MAX_PIECES = MAX_LENGTH // _STRING_OBJECT_LENGTH
_ITERATIONS_PER_TIME_CHECK = 16
# Filters and methods whose result may be far larger than their arguments.
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "to_bytes")
_JOINING = ("replace", "join", "wordwrap", "translate")
_LISTING = ("list", "sort", "unique", "batch", "slice")  # of a text, these make an object of each character
_SPLITTING = ("split", "rsplit", "splitlines")  # these make an object of each piece
# A width in a % or {} format that has five digits or more, or that comes from an argument.
_HUGE_WIDTH = re.compile(r"%(?:\(\w*\))?[-+#0 ]*(?:\*|\d*\.?(?:\d{5}|\*))|\{[^{}]*:[^{}]*(?:\d{5}|\{)")
# These make no text of their argument, and loops use them on the whole conversation.
_HARMLESS = frozenset(
    "length count first last reverse default d items map select reject selectattr rejectattr attr".split()  # noqa: SIM905
)

_deadline = contextvars.ContextVar[float]("deadline")


class Sandbox(SandboxedEnvironment):
    """Compiles one template. When that exceeds a limit in `render`, it raises RunawayError."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def compile_with_limits(self, source: str) -> jinja2.Template:
        """Returns the template for `render`. Call it once, when all filters have been added."""
        if len(source) > MAX_SOURCE_LENGTH:
            raise RunawayError(f"it has more than {MAX_SOURCE_LENGTH:,} characters")
        del self.globals["lipsum"]
        for name in self.filters.keys() - _HARMLESS:
            self.filters[name] = _with_checks(name, self.filters[name])
        self.filters |= {"_time_checked": _time_checked, "_joined": _joined, "_length_checked": _length_checked}
        self.optimized = False  # constant folding would run parts of the template outside the time limit
        self.finalize = _length_checked
        self.concat = _joined  # type: ignore[method-assign]
        return self.from_string(_Guards().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Checks each call of a macro, a function or a method that the template makes."""
        _check_time()
        unwrapped = getattr(function, "__wrapped__", function)  # jinja wraps str.format
        receiver = getattr(unwrapped, "__self__", None)
        if isinstance(receiver, str | int | bytes):
            given = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
            _check_call(function.__name__, [receiver, *args, *given])
        elif isinstance(receiver, list) and function.__name__ == "extend":
            args = _without_iterators(args)
            _check_length(sum(map(_list_length, (receiver, *args))))
        result = super().call(context, function, *args, **keywords)
        if isinstance(result, str):
            _check_length(len(result))
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Checks the size of an operator's result before it is computed."""
        if operator == "+":
            if isinstance(left, str | list | tuple) and isinstance(right, str | list | tuple):
                item_length = 1 if isinstance(left, str) else _ITEM_LENGTH
                _check_length((len(left) + len(right)) * item_length)
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise RunawayError("it computes too large a number")
        elif operator == "%":
            _check_call("format", [left, right])
        elif operator == "*" and isinstance(left, int):
            _check_length(abs(left) * _length(right))
        elif operator == "*" and isinstance(right, int):
            _check_length(_length(left) * abs(right))
        return super().call_binop(context, operator, left, right)


def render(template: jinja2.Template, variables: Mapping[str, object], limit_s: float) -> str:
    """Renders within `limit_s` of this thread's own processor time, so that a busy machine fails no template."""
    _deadline.set(time.thread_time() + limit_s)
    return template.render(variables)


class _Guards(NodeTransformer):
    """Adds checks to a template's syntax tree where jinja has no hook: in loops, comparisons and `~`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _filtered("_time_checked", node.iter)
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if not any(isinstance(each, nodes.Const) for each in (node.expr, node.ops[0].expr)):
            node.expr = _filtered("_length_checked", node.expr)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filtered("_joined", nodes.Tuple(list(map(self.visit, node.nodes)), "load", lineno=node.lineno))


def _filtered(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _time_checked(items: Iterable[object]) -> Iterator[object]:
    for count, item in enumerate(items):
        if count % _ITERATIONS_PER_TIME_CHECK == 0:
            _check_time()
        yield item


def _length_checked(value: object) -> object:
    _check_length(_length(value))
    return value


def _joined(parts: Iterable[object]) -> str:
    """Concatenates the parts, and stops as soon as they are too long together."""
    texts = []
    length = 0
    for part in parts:
        text = part if isinstance(part, str) else str(_length_checked(part))
        length += len(text)
        _check_length(length)
        texts.append(text)
    return "".join(texts)


def _with_checks(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a filter that checks its arguments, and then runs this one."""
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # jinja's own first argument

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        args = _without_iterators(args)
        _check_call(name, [*args[skipped:], *keywords.values()])
        return function(*args, **keywords)

    return checked


def _without_iterators(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments with a list in place of each iterator, so that all can be measured."""
    return tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)


def _check_call(name: str, arguments: list[Any]) -> None:
    """Raises RunawayError if a filter or a method of that name could make too long a result of these arguments."""
    first = arguments[0]
    if isinstance(first, str) and name in _LISTING:
        _check_length(_list_length(first))
    if name == "list":  # which loops use on the whole conversation
        return
    lengths = list(map(_length, arguments))
    _check_length(sum(lengths))
    if name in _PADDING:
        widths = [abs(each) if isinstance(each, int) else _length(each) for each in arguments[1:]]
        places = first.count("\n") + first.count("\t") if isinstance(first, str) else lengths[0] // _ITEM_LENGTH
        _check_length(max(widths, default=0) * (1 + places))
    elif name in _SPLITTING and len(first) > _MAX_PIECES:
        _check_pieces(first, name, [each for each in arguments[1:] if isinstance(each, str | bytes)])
    elif name == "replace" and len(arguments) > 2:
        _check_length(str(first).count(str(arguments[1])) * lengths[2])
    elif name in _JOINING and len(arguments) > 1:
        # The method takes the separator first, and the filter takes it second.
        separator, items = sorted(arguments[:2], key=lambda each: not isinstance(each, str))
        _check_length(_length(separator) * (len(items) if hasattr(items, "__len__") else 1))
    elif name in ("format", "format_map") and isinstance(first, str):
        if _HUGE_WIDTH.search(first):
            raise RunawayError("it pads a text to too great a width")
        _check_length((first.count("%") + first.count("{")) * sum(lengths[1:]))


def _check_pieces(text: str | bytes, method: str, separators: list[str | bytes]) -> None:
    """Raises RunawayError if the method makes too many pieces of the text, which it splits one part at a time."""
    pieces = 0
    for start in range(0, len(text), _MAX_PIECES):
        pieces += len(getattr(text[start : start + _MAX_PIECES], method)(*separators))
        _check_length(pieces * _STRING_OBJECT_LENGTH)


def _list_length(items: Sized) -> int:
    """Returns roughly the bytes that a new list of these items, or of this text's characters, takes."""
    return len(items) * (_STRING_OBJECT_LENGTH if isinstance(items, str) else _ITEM_LENGTH)


def _length(value: object) -> int:
    """Returns roughly the length of the value's text. A list that is held many times over counts each time."""
    if isinstance(value, str | bytes):
        return len(value)
    total = 0
    unvisited = [value]
    while unvisited and total <= MAX_LENGTH:
        each = unvisited.pop()
        if isinstance(each, str):
            total += len(each)
        elif isinstance(each, Namespace):
            unvisited.append(object.__getattribute__(each, "_Namespace__attrs"))
        elif isinstance(each, dict | list | tuple | KeysView | ValuesView | ItemsView):
            _check_time()
            unvisited.extend(each)
            if isinstance(each, dict):
                unvisited.extend(each.values())
            total += _ITEM_LENGTH * len(each)
    return total


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise RunawayError(f"it makes more than {MAX_LENGTH:,} characters")


def _check_time() -> None:
    if time.thread_time() > _deadline.get(float("inf")):
        raise RunawayError("it takes too long")
