"""This package turns a conversation into a prompt, and a reply's text into reasoning, an answer and tool calls.

`template_analysis` learns a model's formats from its chat template. `prompt_builder` renders a request's prompt, and
makes an `Outline` of its reply. Both the grammar that the engine enforces (`grammar`) and the parser in the user's
process (`output_parser`) follow from that one outline, so the parser meets only what the grammar allows. Both work on
text: the engine passes on the control tokens that the outline names, and hides the others from both. All that is
particular to tools is in `tool_calls`, and to images in `images`.

`template` renders, once `template_quirks` has adapted the messages to it. `reasoning_control` turns reasoning on or
off, and `prefill` finds the start of a reply that is to be continued.

The package runs in the user's process, and loads no llama.cpp. It may use `text`, `config`, `types`, `outputs` and
`errors`.
"""
