"""Each format's grammar and parser are learnt from its template, and agree with each other."""

import json
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from llmrun import ArgumentError
from llmrun.chat.tool_calls.definitions import tool_set_of
from tests.support import templates
from tests.support.grammars import allows, analysis_of, grammar_of, prepare, read


class Place(pydantic.BaseModel):
    city: str
    floor: int = pydantic.Field(0, ge=0, le=9)


def book(place: Place, note: str, guests: list[str] = (), unit: Literal["c", "f"] | None = None, quiet: bool = False):
    """Books a room."""


def book_all():
    pass


TOOLS = [book, book_all]
ARGUMENTS = {"place": {"city": "Oslo", "floor": 3}, "note": ' 1 <b>\n"é" \\', "guests": ["a", "b,}"], "unit": "c"}
CALLS = [("book", ARGUMENTS), ("book_all", {})]
BOUNDED = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "size": {"anyOf": [{"enum": ["s", "7"]}, {"type": "null"}]},
        "marks": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "maxItems": 2},
        "again": {"$ref": "#/properties/code"},
    },
    "required": ["code", "marks"],
    "$defs": {"mark": {"type": "integer", "minimum": 1, "maximum": 6}},
}


def written(analysis, calls, tools=TOOLS):
    calls = calls[: 1 if analysis.printed_format.separator is None else None]
    made = [
        {"id": f"12345678{i}", "type": "function", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(calls)
    ]
    return analysis.written({"content": "", "tool_calls": made}, tool_set_of(tools, None, None).shown).rstrip(), calls


@pytest.fixture(params=templates.CALLS)
def analysis(request):
    return templates.analysis(request.param)


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_calls_are_allowed_and_read_back_however_they_are_cut(analysis, step):
    text, calls = written(analysis, CALLS)
    assert read(prepare(analysis, tools=TOOLS), f"<think>\nHm. </think>\n{text}", step) == ("Hm.", "", calls)
    assert all(allows(prepare(analysis, tools=TOOLS, tool_choice=each), text) for each in ("auto", "required"))


@pytest.mark.parametrize(
    "wrong", [{"place": {"city": "Oslo", "floor": 12}}, {"unit": "k"}, {"quiet": "yes"}, {"other": 1}, {"note": None}]
)
def test_arguments_against_the_schema_are_not_allowed(analysis, wrong):
    arguments = {key: value for key, value in (ARGUMENTS | wrong).items() if value is not None}
    assert not allows(prepare(analysis, tools=TOOLS), written(analysis, [("book", arguments)])[0])


def test_whatever_the_grammar_lets_through_is_valid(analysis):
    prepared = prepare(analysis, tools=[{"name": "f", "parameters": BOUNDED}], tool_choice="f", reasoning=False)
    for seed in range(12):
        grammar, rng, tokens = grammar_of(prepared), np.random.default_rng(seed), []
        while 256 not in tokens:
            logits = rng.normal(size=257).astype(np.float32)
            tokens.append(grammar.choose(logits, lambda each: int(each.argmax())))
            grammar.accept(tokens[-1])
        _, text, ((name, arguments),) = read(prepared, bytes(tokens[:-1]).decode(), random.Random(seed).randint(1, 5))
        assert (text, name) == ("", "f")
        jsonschema.validate(arguments, BOUNDED)


def test_the_choice_of_tools(analysis):
    both, one = written(analysis, CALLS[::-1])[0], written(analysis, CALLS[1:])[0]

    def allowed(**options):
        return [allows(prepare(analysis, tools=TOOLS, **options), each) for each in ("No <call.", one, both)]

    several = analysis.printed_format.separator is not None
    assert allowed() == [True, True, True]
    assert allowed(tool_choice="required", parallel_tool_calls=False) == [False, True, not several]
    assert allowed(tool_choice="none") == [True, False, False]
    assert allowed(tool_choice=book) == [False, False, False]


def test_text_may_come_before_a_call_and_an_answer_in_place_of_one():
    analysis = templates.analysis("xml")
    text, calls = written(analysis, CALLS)
    assert read(prepare(analysis, tools=TOOLS), f"A <ca l.\n\n{text}") == ("", "A <ca l.", calls)
    prepared, answer = prepare(analysis, tools=TOOLS, schema=Place), '{"city": "<call>"}'
    assert [allows(prepared, each) for each in (text, answer, "Oslo")] == [True, True, False]
    assert read(prepared, answer) == ("", answer, [])


class Tree(pydantic.BaseModel):
    n: int
    kids: list["Tree"] = []


DEFINED = Tree.model_json_schema()["$defs"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Tree, {"n": 1, "kids": [{"n": 2}]}, {"n": "x"}),
        ({"anyOf": [Place.model_json_schema(), {"$ref": "#/$defs/Tree"}], "$defs": DEFINED}, {"city": "a"}, {}),
        ({"additionalProperties": {"type": "string"}}, {"a": "12"}, None),
        (
            {"properties": {"a": {"enum": ["1", 3]}, "b": {"type": "number, integer", "enum": None}}},
            {"a": "1", "b": 2},
            {"a": 2},
        ),
        (
            {"properties": {"a": {"properties": {"first name": {"type": "string"}}}}},
            {"a": {"first name": "x"}},
            {"a": {"b": 1}},
        ),
        ({"properties": {"a": {"type": "object"}}}, {"a": {"k": "v"}}, {"a": 1}),
        ({"properties": {"a": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}}, {"a": -5}, {"a": 0.5}),
        (
            {"properties": {"a": {"type": "string", "pattern": r"^{[^[\]\0]+}$", "maxLength": 9.0}}},
            {"a": "{b}"},
            {"a": "{[}"},
        ),
        (
            {"properties": {"a": {"type": "array", "items": {"type": "string"}, "maxItems": 2}}},
            {"a": ["", "c"]},
            {"a": [*"abc"]},
        ),
        (
            {
                "properties": {
                    "a": {"$ref": "#/$defs/Tree", "properties": {"b": {"type": "integer"}}, "required": ["b"]}
                },
                "$defs": DEFINED,
            },
            {"a": {"n": 1, "b": 2}},
            {"a": {}},
        ),
    ],
)
@pytest.mark.parametrize("call", ["json", "xml", "quoted"])
def test_schemas_as_real_tools_have_them(call, schema, good, bad):
    tools, analysis = [{"name": "f", "parameters": schema}], templates.analysis(call)
    prepared, text = prepare(analysis, tools=tools), written(analysis, [("f", good)], tools)[0]
    assert allows(prepared, text) and read(prepared, text)[2] == [("f", good)]
    assert bad is None or not allows(prepared, written(analysis, [("f", bad)], tools)[0])


def test_a_bare_string_ends_at_its_tag_and_reasoning_may_mention_a_call():
    prepared = prepare(
        templates.analysis("xml"), tools=[{"name": "f", "parameters": {"additionalProperties": {"type": "string"}}}]
    )
    call = "<call><fn=f><arg=a>\n</arg><arg=b>\nx</arg></fn></call>"
    for text in (f"<think>Use <call> tags.</think>{call}", f"<think>Use <call> tags.{call}"):
        assert allows(prepared, text) and read(prepared, text) == ("Use <call> tags.", "", [("f", {"a": "", "b": "x"})])
    assert not allows(prepared, "<think></think>Use <call> tags.")


def test_a_conversation_is_made_plainer_until_its_template_takes_all_of_it():
    analysis = analysis_of(
        "{% for m in messages if (m.role != 'system' or m is sameas messages[0]) %}"
        "{{ raise_exception('alternate') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}"
        "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}|{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    roles = ("system", "developer", "user", None, "tool", "user")
    prompt = prepare(
        analysis, [{"role": role, "content": str(at)} if role else call for at, role in enumerate(roles)]
    ).prompt
    assert analysis.formats and prompt.startswith("0\n\n1|2|") and prompt.endswith("|4\n\n5|")


def test_a_template_without_tools_gets_them_by_prompt():
    analysis = analysis_of(
        "{% for m in messages %}{{ raise_exception('no') if m.role not in ('user', 'assistant') }}"
        "{{ m.role }}: {{ m.content }}|{% endfor %}"
    )
    call = {"id": "x", "function": {"name": "book_all", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call, call]}]
    prepared = prepare(analysis, messages + [{"role": "tool", "content": "42"}] * 2, tools=TOOLS)
    assert (
        prepared.prompt.count("user: ") == prepared.prompt.count("\n42\n") == 2 and "Books a room." in prepared.prompt
    )
    said = prepared.prompt.partition("assistant: ")[2].partition("|")[0]
    assert allows(prepared, said) and read(prepared, said) == ("", "", [("book_all", {})] * 2)


@pytest.mark.parametrize("call", ["json", "xml"])
def test_keywords_beyond_a_grammar_are_refused_only_for_a_strict_tool(call):
    fields = {"ids": {"type": "array", "uniqueItems": True}, "to": {"type": "string", "pattern": "^(?!x)"}}
    fields |= {
        "at": {"type": "string", "format": "path"},
        "more": {"type": "object", "propertyNames": {"type": "string"}},
    }
    tool, analysis = {"name": "f", "parameters": {"properties": fields}}, templates.analysis(call)
    assert allows(
        prepare(analysis, tools=[tool]), written(analysis, [("f", {"ids": [1], "more": {"a": 1}})], [tool])[0]
    )
    with pytest.raises(ArgumentError, match=r"uniqueItems|look-around"):
        grammar_of(prepare(analysis, tools=[tool | {"strict": True}]))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tools": [book, book]}, "Two tools"),
        ({"tools": [lambda: 1]}, "is named '<lambda>'"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [book], "tool_choice": "bok"}, "Did you mean 'book'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"schema": {}, "regex": "a"}, "one form"),
        ({"schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "64 levels"),
    ],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises(ArgumentError, match=problem):
        prepare(templates.analysis(), **options)
