"""Each family's other ways to write the same calls are allowed, and read as those calls."""

import json

import pytest

from tests.support import templates
from tests.support.grammars import allows, prepare, read

READ = {
    "name": "read",
    "parameters": {
        "properties": {
            "path": {"type": "string"},
            "offset": {"type": "integer"},
            "limit": {"type": "integer"},
            "raw": {"type": "boolean"},
            "tags": {"type": "array"},
        },
        "required": ["path"],
    },
}
TOOLS = [READ, {"name": "read_all", "parameters": {}}]
A = '{"path": "a"}'
ONE = [("read", {"path": "a"})]
TWO = [*ONE, ("read_all", {})]

QWEN = "Qwen-Qwen2.5-7B-Instruct"
CODER = "Qwen3-Coder"
GEMMA = "google-gemma-4-31B-it"
OSS = "openai-gpt-oss-120b"
LLAMA = "meta-llama-Llama-3.3-70B-Instruct"
MISTRALS = (
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
)
HERMES = '{"name": "read", "arguments": {"path": "a"}}'
XML = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"
NEXT = "<|end|><|start|>assistant"
K3_CALL = (
    '<|open|>tools<|sep|><|open|>call tool="read" index="1"<|sep|><|open|>argument key="path" type="string"<|sep|>a'
    "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
)
INKLING = '<|content_invoke_tool_json|>{"name":"read","args":{"path":"a"}}<|end_message|>'

# Each row has a template, a reply that is only calls, and those calls.
ONLY_CALLS = [
    (QWEN, f"<tool_call>{HERMES}</tool_call>", ONE),
    (QWEN, f"<tool_call>\n{HERMES}", ONE),
    (QWEN, f"<tool_call>\n{json.dumps(json.loads(HERMES), indent=4)}\n</tool_call>\n", ONE),
    (QWEN, '<tool_call>\r\n{ "name" : "read" , "arguments" : { "path" : "a" } }\r\n</tool_call>', ONE),
    (QWEN, f'<tool_call>\n{{"arguments": {A}, "name": "read"}}\n</tool_call>\n\n<tool_call>{{"name":"read_all"}}', TWO),
    (QWEN, f'<tool_call>[{HERMES}, {{"name": "read_all", "arguments": {{}}}}]</tool_call>', TWO),
    (
        QWEN,
        r'<tool_call>{"name":"read","arguments":{"limit":5,"offset":2,"path":"\/\u00e9\ud83d\uDE00\b"}}</tool_call>',
        [("read", {"limit": 5, "offset": 2, "path": "/é😀\b"})],
    ),
    (CODER, XML, ONE),
    (CODER, f"{XML}\n</tool_call>", ONE),
    (CODER, "<tool_call><function=read><parameter=path>a</parameter></function></tool_call>", ONE),
    (CODER, f"<tool_call>\n{XML}\n</tool_call>\n\n<tool_call>\n<function=read_all>\n</function>\n</tool_call>", TWO),
    (
        CODER,
        "<tool_call>\n<function=read>\n<parameter=raw>\nTrue\n</parameter>\n<parameter=tags>\n['x', None]\n"
        "</parameter>\n<parameter=path>\n\n a\n\n</parameter>\n</function>\n</tool_call>",
        [("read", {"raw": True, "tags": ["x", None], "path": "\n a\n"})],
    ),
    (
        GEMMA,
        '<|tool_call>call:read{tags:[<|"|>x<|"|>,{k:<|"|>"<|"|>,<|"|>j<|"|>:null}], path: "a"}<tool_call|>',
        [("read", {"tags": ["x", {"k": '"', "j": None}], "path": "a"})],
    ),
    (GEMMA, '<|tool_call>call:read{path:<|"|>a<|"|>}<tool_call|>\n<|tool_call>call:read_all{}<tool_call|>', TWO),
    *(
        (OSS, f"{header}<|message|>{A}", ONE)
        for content_type in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
        for header in (
            f" to=functions.read<|channel|>commentary{content_type}",
            f"<|channel|>commentary to=functions.read{content_type}",
            f"<|channel|>analysis to=functions.read{content_type}",
        )
    ),
    (OSS, f"<|channel|>commentary to=read<|message|>{A}{NEXT} to=functions.read_all<|message|>{{}}", TWO),
    (LLAMA, HERMES, ONE),
    (LLAMA, f'<|python_tag|>{{"type": "function", "name": "read", "parameters": {A}}}', ONE),
    (LLAMA, f'{{\n  "type": "function",\n  "name": "read",\n  "parameters": {A}\n}}', ONE),
    (LLAMA, f'{{"parameters": {A}, "name": "read"}}; {{"name": "read_all", "parameters": {{}}}}', TWO),
    (LLAMA, f"<function=read>{A}</function>", ONE),
    (LLAMA, '<|python_tag|>read.call(path="a")', ONE),
    (LLAMA, "[read(path='a'), read_all()]", TWO),
    (LLAMA, '<|python_tag|>[read(path="a"), read_all()]', TWO),
    *(
        (name, text, TWO)
        for name in MISTRALS
        for text in (
            f'[TOOL_CALLS] [{HERMES}, {{"arguments": {{}}, "name": "read_all", "id": "abcdefghi"}}]',
            f"[TOOL_CALLS]read[ARGS]{A}[TOOL_CALLS]read_all[CALL_ID]abcdefghi[ARGS]{{}}",
            f"[TOOL_CALLS]read{A}\n[TOOL_CALLS]read_all{{}}",
        )
    ),
    ("GLM-4.7-Flash", "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n</tool_call>", ONE),
    ("moonshotai-Kimi-K2", f"<|tool_call_begin|> read:0 <|tool_call_argument_begin|> {A} <|tool_call_end|>", ONE),
    (
        "deepseek-ai-DeepSeek-V3.1",
        f"<｜tool_calls_begin｜><｜tool▁call▁begin｜>read<｜tool▁sep｜>{A}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ONE,
    ),
    (
        "LFM2-8B-A1B",
        r"""<|tool_call_start|>[read(raw=False, path='it\'s \x41\d'),read_all( )]<|tool_call_end|>""",
        [("read", {"raw": False, "path": "it's A\\d"}), TWO[1]],
    ),
    (
        "openbmb-MiniCPM5-1B",
        '<function name="read">\n<param name="path"><![CDATA[</param>]]></param>\n</function>',
        [("read", {"path": "</param>"})],
    ),
    (
        "IFM-K2-Horizon",
        "<ifm|tool_calls>\n<ifm|tool_call>read\n<ifm|arg_key>path</ifm|arg_key>\n<ifm|arg_type>string</ifm|arg_type>\n"
        "<ifm|arg_value>a</ifm|arg_value>\n</ifm|tool_call>\n</ifm|tool_calls>",
        ONE,
    ),
    ("IFM-K2-Horizon", f"<ifm|tool_calls>\n<ifm|tool_call>{HERMES}</ifm|tool_call>\n</ifm|tool_calls>", ONE),
    ("thinkingmachines-Inkling", INKLING, ONE),
    (QWEN, f"<tool_call>\n  \n  {HERMES}\n  \n</tool_call>", ONE),
    (LLAMA, f"{HERMES} ; {HERMES}", ONE * 2),
    (OSS, f" to=functions.read<|message|>{A}<|call|><|start|>assistant to=functions.read_all<|message|>{{}}", TWO),
    (
        "Kimi-K2-Instruct",
        f"<|tool_call_section_begin|><|tool_call_begin|>read:0<|tool_call_argument_begin|>{A}<|tool_call_end|>"
        "<|tool_call_section_end|>",
        ONE,
    ),
    (
        "Kimi-K3",
        f'<|open|>tools<|sep|><|open|>call tool="read" index="1"<|sep|><|open|>json type="object"<|sep|>{A}'
        "<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
        ONE,
    ),
    (
        "deepseek-ai-DeepSeek-V3.2",
        f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="read">\n  {A}\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="read_all">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
        TWO,
    ),
    (
        "MiniMax-M2",
        "<minimax:tool_call><invoke name='read'><parameter name=path>a</parameter></invoke>"
        "<invoke name=read_all></invoke></minimax:tool_call>",
        TWO,
    ),
    ("LFM2.5-Instruct", f"<|tool_call_start|>[\n  {HERMES}]<|tool_call_end|>", ONE),
    ("LFM2.5-8B-A1B", '<|tool_call_start|>read(path="a")<|tool_call_end|>', ONE),
    (
        "LFM2.5-8B-A1B",
        '<|tool_call_start|>[\n  read(path = """a ""b"\n""", tags=[""],\n)]<|tool_call_end|>',
        [("read", {"path": 'a ""b"\n', "tags": [""]})],
    ),
    (
        "CohereForAI-c4ai-command-r-plus-tool_use",
        f"Action:\n```json\n{json.dumps([{'tool_name': 'read', 'parameters': {'path': 'a'}}], indent=4)}\n```",
        ONE,
    ),
]

# Each row has a template, a reply, and its reasoning, text and calls.
WITH_TEXT = [
    (QWEN, f"First.\n<tool_call>{HERMES}</tool_call>\nDone.", ("", "First.\nDone.", ONE)),
    (QWEN, f"<tool_call>{HERMES}</tool_call> And <tool_call>{HERMES}</tool_call>\n", ("", "And", ONE * 2)),
    (CODER, f"I'll read it.\n\n{XML}", ("", "I'll read it.", ONE)),
    (CODER, "Use <function=other> and <functional>.", ("", "Use <function=other> and <functional>.", [])),
    ("Qwen3.5-4B", f"Hm.<tool_call>\n{XML}\n</tool_call>\n</think>\n\nDone.", ("Hm.", "Done.", ONE)),
    ("Qwen3.5-4B", f"First <tool_call>\n{XML}\n</tool_call> then.</think>", ("First then.", "", ONE)),
    (LLAMA, f"Here it is: {HERMES} Done.", ("", "Here it is: Done.", ONE)),
    (LLAMA, 'A user is {"name": "Bo"}, or [read more].', ("", 'A user is {"name": "Bo"}, or [read more].', [])),
    (GEMMA, "Done.<|channel>thought\n<channel|>", ("", "Done.", [])),
    (
        OSS,
        f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Reading.{NEXT}"
        f" to=functions.read<|channel|>commentary json<|message|>{A}",
        ("Hm.", "Reading.", ONE),
    ),
    (
        OSS,
        f"<|channel|>commentary<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final <|constrain|>json<|message|>{A}",
        ("Hm.", A, []),
    ),
    (
        "Kimi-K3",
        f"Hm.<|close|>think<|sep|><|open|>response<|sep|>Reading.<|close|>response<|sep|>{K3_CALL}",
        ("Hm.", "Reading.", ONE),
    ),
    (
        "Kimi-K3",
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>Hi.<|close|>response<|sep|><|close|>message<|sep|>",
        ("Hm.", "Hi.", []),
    ),
    (
        "thinkingmachines-Inkling",
        f"<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Reading.<|end_message|>"
        f"<|message_model|>read{INKLING}",
        ("Hm.", "Reading.", ONE),
    ),
    ("meetkai-functionary-medium-v3.2", f"all\nI read\nit.>>>read\n{A}", ("", "I read\nit.", ONE)),
    (
        "muse-glimmer",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Hi.",
        ("Hm.", "Hi.", []),
    ),
    ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Hi.", ("Hm.", "Hi.", [])),
]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("name", "text", "calls"), ONLY_CALLS)
def test_a_spelling_is_allowed_and_read(name, text, calls, choice):
    prepared = prepare(templates.real_analyses()[name], tools=TOOLS, tool_choice=choice)
    text = prepared.outline.reasoning.close + text if prepared.outline.is_reasoning else text
    assert read(prepared, text) == read(prepared, text, 1000) == ("", "", calls)
    assert allows(prepared, text)
    assert not allows(prepared, text.replace("path", "other"))  # so the grammar did see a call


@pytest.mark.parametrize(("name", "text", "parts"), WITH_TEXT)
def test_text_may_stand_around_calls(name, text, parts):
    prepared = prepare(templates.real_analyses()[name], tools=TOOLS)
    assert read(prepared, text) == read(prepared, text, 1000) == parts
    assert allows(prepared, text)
    assert not parts[2] or not allows(prepared, text.replace("path", "other"))


@pytest.mark.parametrize(("name", "text", "calls"), ONLY_CALLS)
def test_no_spelling_gets_past_the_choice_of_tools(name, text, calls):
    analysis = templates.real_analyses()[name]
    one = prepare(analysis, tools=TOOLS, parallel_tool_calls=False)
    text = one.outline.reasoning.close + text if one.outline.is_reasoning else text
    assert not allows(prepare(analysis, tools=TOOLS, tool_choice="none"), text)
    assert allows(one, text) == (len(calls) == 1)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_grammars_answer_may_start_as_a_marker_does(tools):
    grammar = 'root ::= [ \\n]* "[" [0-9]+ "]"'
    prepared = prepare(templates.real_analyses()[MISTRALS[2]], grammar=grammar, tools=tools)
    assert allows(prepared, "\n[1]") and allows(prepared, "\n[THINK]Hm.[/THINK]\n[1]")
    assert not allows(prepared, "\n[a]")


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["item", "item"], [0, 1]),
        (["item", "count"], {"item": 0, "count": 1}),
        (["count", "item"], {"count": 0, "item": 1}),
        (["item", "item", "count"], {"item": 1, "count": 2}),
    ],
)
def test_nested_tags_without_a_type_are_an_array_only_if_all_are_items(keys, value):
    prepared = prepare(templates.real_analyses()["MiniMax-M3"], tools=TOOLS)
    members = "".join(f"<{key}>{index}</{key}>" for index, key in enumerate(keys))
    text = f'<tool_call><invoke name="read"><tags><item>{members}</item></tags><path>a</path></invoke></tool_call>'
    text = text.replace("<", "]<]minimax[>[<")
    assert allows(prepared, text)
    assert read(prepared, text)[2] == read(prepared, text, 1000)[2] == [("read", {"tags": [value], "path": "a"})]


def test_each_effort_may_have_its_own_tags():
    prepared = prepare(templates.real_analyses()["IFM-K2-Horizon"], reasoning="low")
    assert read(prepared, "Hm.</ifm|think_faster>Hi.") == ("Hm.", "Hi.", [])


@pytest.mark.parametrize("call", ["json", "xml", "quoted"])
def test_white_space_is_bounded(call):
    analysis = templates.analysis(call)
    prepared = prepare(analysis, tools=TOOLS)
    made = [{"function": {"name": "read", "arguments": {"path": "a", "tags": [1]}}}]
    text = analysis.written({"content": "", "tool_calls": made})
    for space in " \n":
        assert [allows(prepared, text.replace("[1]", f"[{space * count}1]")) for count in (3, 100)] == [True, False]
