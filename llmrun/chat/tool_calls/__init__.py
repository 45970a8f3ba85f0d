"""This package holds tool calling, from a request's tools to the calls in its reply.

`definitions` checks the tools, and `history` the earlier calls and their results. `formats` says how a model writes
calls, and `calls_as_text` stands in for a template that prints none. `call_grammar` holds the model to its formats,
with `pairs_grammar`, `value_grammar` and `scalar_grammar` for the arguments. `tool_parser` reads what it writes, with
`pairs_parser` and `value_parser`. Nothing here runs a tool.

It may use the modules of `chat` for schemas, messages and Lark. It renders no template itself.
"""
