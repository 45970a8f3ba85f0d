"""This package holds tool calling, from a request's tools to the calls in its reply.

`definitions` checks the tools, and `history` the earlier calls and their results. `format_detection` learns a
`call_format` from a chat template, and `prompted_format` stands in where there is none. `call_grammar` and
`pairs_grammar` hold the model to the format, and `tool_parser` reads what it writes. Nothing here runs a tool.

It may use the modules of `chat` for schemas, messages and Lark. It renders no template itself.
"""
