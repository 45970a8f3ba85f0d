"""A tool's schema keeps a call valid, and is loosened rather than lose an argument or refuse a request."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from llmrun import ArgumentError
from llmrun.chat.output_parser import OutputParser
from tests.support import templates
from tests.support.grammars import allows, grammar_of, prepare, read
from tests.support.random_tools import RandomTools

INTEGER = {"type": "integer"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}

three_formats = pytest.mark.parametrize("call", ["json", "xml", "quoted"])


def reply(call, schema, arguments, **tool):
    """Returns a request for one tool with that schema, and the text of a call with those arguments."""
    analysis = templates.analysis(call)
    made = [{"id": "123456789", "function": {"name": "f", "arguments": arguments}}]
    prepared = prepare(analysis, tools=[{"name": "f", "parameters": schema, **tool}])
    return prepared, analysis.written({"content": "", "tool_calls": made})


@three_formats
@pytest.mark.parametrize("strict", [False, True])
def test_keys_come_in_any_order_at_any_depth_and_once_each(call, strict):
    schema = {"properties": {"offset": INTEGER, "limit": INTEGER, "rows": {"type": "array", "items": AB}}}
    values = {"offset": 1, "limit": 2, "rows": [{"b": 3, "a": 4}]}
    for keys in itertools.permutations(values):
        prepared, text = reply(call, schema, {key: values[key] for key in keys}, strict=strict)
        assert allows(prepared, text) and read(prepared, text)[2] == [("f", values)]
        assert not allows(prepared, text.replace("limit", "offset"))


@three_formats
def test_more_keys_than_a_rule_can_count(call):
    keys = [f"k{index}" for index in range(70)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys}
    assert allows(*reply(call, schema, dict.fromkeys(reversed(keys), 1)))
    assert not allows(*reply(call, schema, dict.fromkeys(keys[1:], 1)))


def test_a_strict_tool_gets_every_one_of_many_required_keys():
    keys = [f"k{index}" for index in range(70)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys}
    assert allows(*reply("json", schema, dict.fromkeys(keys, 1), strict=True))
    assert not allows(*reply("json", schema, dict.fromkeys(keys[:-1], 1), strict=True))


@pytest.mark.parametrize(
    "node", [{"type": "string", "not": {"const": "x"}}, {"type": "boolean", "not": {"const": True}}]
)
def test_a_strict_tool_is_refused_where_a_value_without_quotes_cant_be_enforced(node):
    with pytest.raises(ArgumentError, match="'not' can't be enforced"):
        reply("xml", {"properties": {"v": node}}, {}, strict=True)


@three_formats
@pytest.mark.parametrize(
    ("schema", "is_open"),
    [
        ({"type": "object"}, True),
        ({"type": "object", "properties": {}, "additionalProperties": {}}, True),
        ({"type": "object", "properties": {}}, False),
        ({"type": "object", "additionalProperties": False}, False),
        ({}, False),
    ],
)
def test_a_tool_that_lists_no_keys_takes_any_only_if_its_schema_says_so(call, schema, is_open):
    assert allows(*reply(call, schema, {}))
    assert allows(*reply(call, schema, {"a": 1})) == is_open


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (INTEGER, "1.5"),
        (INTEGER | {"minimum": 0}, "-1"),
        (AB, '{"c": 1}'),
        (AB | {"required": ["a"]}, '{"b": 1}'),
        ({"type": "array"}, r'["\ud800"]'),
    ],
)
def test_a_string_without_quotes_stays_one_if_it_spells_no_valid_value(other, text):
    prepared, written = reply("xml", {"properties": {"v": {"anyOf": [{"type": "string"}, other]}}}, {"v": text})
    assert allows(prepared, written) and read(prepared, written)[2] == [("f", {"v": text})]


@pytest.mark.parametrize("call", ["json", "xml"])
def test_unions_that_multiply_are_left_to_the_model(call):
    union = {"anyOf": [{"$ref": "#/properties/v"}] * 200 + [INTEGER]}
    prepared, text = reply(call, {"properties": {"v": union}}, {"v": 1})
    assert allows(prepared, text) and read(prepared, text)[2] == [("f", {"v": 1})]


def test_a_long_chain_of_references_doesnt_end_the_process():
    links = {str(index): {"type": "array", "items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(1500)}
    schema = {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": links | {"1500": INTEGER}}
    for prepared, text in (
        reply("json", schema, {"v": [[]]}),
        (prepare(templates.analysis(), schema=schema), '{"v": [[]]}'),
    ):
        assert allows(prepared, text) and not allows(prepared, text.replace("[]", "1"))


@three_formats
@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        ({"allOf": [AB, {"properties": {"a": {"minimum": 2}, "c": INTEGER}}]}, {"c": 1, "b": 1, "a": 2}, {"a": 1}),
        (AB | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1, "a": 2}, {}),
        (AB | {"if": {"required": ["a"]}, "then": {"properties": {"c": INTEGER}}}, {"c": 1, "a": 2}, {"a": []}),
        (AB | {"patternProperties": {"^x": INTEGER}, "additionalProperties": False}, {"x1": 1, "a": 2}, {"x1": []}),
        ({"const": {"a": 1, "b": [True]}}, {"b": [True], "a": 1}, {"a": 1}),
        ({"type": "array", "items": [INTEGER, {"type": "boolean"}], "additionalItems": False}, [1, True], [1, True, 2]),
        ({"type": "array", "prefixItems": [INTEGER] * 40, "minItems": 40}, [1] * 40, [1] * 39),
        ({"type": "string", "pattern": r"^[0-9]\$"}, "5$ each", "five"),
        ({"oneOf": [{"const": index} for index in range(2100)]}, 2099, None),
        ({"type": "INTEGER", "nullable": True}, None, 0.5),
        ({"type": "str"}, "12", None),
        ({"type": "number", "minimum": 0, "maximum": 1}, 1e-05, 1e16),
        ({"type": "string", "format": "uri"}, "https://example.com/größe", None),
    ],
)
def test_what_a_schema_allows_is_allowed(call, node, good, bad):
    schema = {"properties": {"v": node}}
    prepared, text = reply(call, schema, {"v": good})
    assert allows(prepared, text) and read(prepared, text)[2] == [("f", {"v": good})]
    assert bad is None or not allows(*reply(call, schema, {"v": bad}))


@three_formats
@pytest.mark.parametrize(
    ("node", "value"),
    [
        ({"$ref": "#/$defs/absent"}, {"any": [1]}),
        ({"$ref": "#anchor"}, 7),
        ({"$ref": "https://example.com/schema"}, 7),
        ({"type": "string", "pattern": "(unclosed"}, "x"),
        ({"type": "string", "pattern": r"^(a)\1$"}, "aa"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, 3),
        ({"type": "array", "contains": INTEGER}, [1]),
    ],
)
def test_a_part_that_cant_be_enforced_is_left_to_the_model_unless_the_tool_is_strict(call, node, value):
    schema = {"properties": {"v": node, "n": INTEGER}, "required": ["v"]}
    prepared, text = reply(call, schema, {"n": 1, "v": value})
    assert allows(prepared, text) and read(prepared, text)[2] == [("f", {"n": 1, "v": value})]
    assert not allows(*reply(call, schema, {"n": 0.5, "v": value}))
    with pytest.raises(ArgumentError, match="can't be enforced"):
        grammar_of(reply(call, schema, {}, strict=True)[0])


def test_a_forbidden_token_is_drawn_again_among_many_tools():
    llama = templates.real_analyses()["meta-llama-Llama-3.3-70B-Instruct"]
    grammar = grammar_of(prepare(llama, tools=[{"name": f"tool_{index}"} for index in range(128)]))
    grammar.accept(ord("{"))
    wishes = np.zeros(257, np.float32)
    wishes[[0xFE, ord('"')]] = 2, 1  # no text has that byte
    assert grammar.choose(wishes, lambda each: int(each.argmax())) == ord('"')


def test_an_object_may_have_a_thousand_keys():
    schema = {"properties": {f"k{index}": {"type": "string"} for index in range(1100)}}
    assert allows(*reply("xml", schema, {"k7": "a", "k1099": "b"}))


def test_the_usual_spelling_is_drafted_until_the_model_leaves_it():
    prepared, text = reply("json", AB | {"required": ["a"]}, {"a": 1})

    def expected_after(start):
        grammar = grammar_of(prepared)
        for token in start.encode():
            grammar.accept(token)
        return bytes(grammar.forced).decode(), bytes(grammar.expected).decode()

    assert expected_after("<call>") == ("", text.removeprefix("<call>").partition(" {")[0] + ' {"a":')
    assert expected_after('<call>{"n') == ('ame"', 'ame"')


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", '<call>\n{"name": "f", "arguments": {"a": 1}}</call>'),
        ("<call>{", '<call>{"name":"f","arguments":{"a":1}}'),
    ],
)
def test_a_model_that_is_forced_to_call_takes_no_detours(start, expected):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}]
    grammar = grammar_of(prepare(templates.analysis(), tools=tools, tool_choice="f", reasoning=False))
    written = list(start.encode())
    for token in written:
        grammar.accept(token)
    wishes = np.zeros(257, np.float32)
    wishes[[*b"~ \n}n", 256]] = 9, 8, 8, 3, 2, 1  # it wants to write text, or else white space
    while 256 not in written:
        written.append(grammar.choose(wishes.copy(), lambda each: int(each.argmax())))
        grammar.accept(written[-1])
    text = bytes(written[:-1]).decode()
    assert text.strip() == expected


@pytest.mark.parametrize(("wish", "expected"), [(ord("~"), 256), (ord("<"), ord("<"))])
def test_after_a_required_call_a_wish_for_text_ends_the_reply_and_one_for_a_call_doesnt(wish, expected):
    grammar = grammar_of(prepare(templates.analysis(), tools=[{"name": "f"}], tool_choice="required", reasoning=False))
    for token in b'<call>\n{"name": "f", "arguments": {}}</call>\n\n':
        grammar.accept(token)
    wishes = np.zeros(257, np.float32)
    wishes[[256, ord("<"), wish]] = 1, 2, 3
    assert grammar.choose(wishes, lambda each: int(each.argmax())) == expected


@three_formats
def test_a_call_that_is_cut_off_is_complete_only_with_all_its_arguments(call):
    prepared, text = reply(call, AB, {"a": 1, "b": 2})
    for end in range(len(text) + 1):
        parser = OutputParser(prepared.outline)
        arguments = "".join(each.arguments for each in parser.feed(text[:end], "length").calls)
        assert not parser.has_called or json.loads(arguments) == {"a": 1, "b": 2}
    assert parser.has_called


@pytest.mark.slow
def test_a_model_that_strays_from_a_real_format_still_makes_valid_calls():
    for name, analysis in templates.real_analyses().items():
        rng = random.Random(name)
        made = [RandomTools(rng.random()).call(each) for each in ("get", "get_all")]
        if not analysis.formats:
            continue
        schemas = {tool["name"]: tool["parameters"] for tool, _ in made}
        parallel = rng.random() < 0.7
        prepared = prepare(analysis, tools=[tool for tool, _ in made], parallel_tool_calls=parallel)
        calls = templates.printed_calls(analysis, made)[0]
        start = prepared.outline.reasoning.close if prepared.outline.is_reasoning else ""
        text = strayed(grammar_of(prepared), f"{start}{calls} So {calls}".encode(), rng)
        found = read(prepared, text, rng.randint(1, 6))[2]
        assert parallel or len(found) <= 1, text
        for tool, arguments in found:
            jsonschema.validate(arguments, schemas[tool], jsonschema.Draft202012Validator)


def strayed(grammar, script, rng):
    """Returns the reply of a model that tries to write the script, and now and then writes noise or skips ahead."""
    noise = np.random.default_rng(rng.getrandbits(32))
    written = []
    at = 0
    while 256 not in written:
        logits = noise.normal(size=257).astype(np.float32)
        wanted = script[at] if at < len(script) else 256
        logits[wanted] = 99 if rng.random() > 0.01 else -99
        # Whatever is open gets closed in the end.
        at = at if at < len(script) + 50 else len(script) // 2
        written.append(grammar.choose(logits, lambda each: int(each.argmax())))
        grammar.accept(written[-1])
        at += written[-1] == wanted or rng.random() < 0.3
    return bytes(written[:-1]).decode()
