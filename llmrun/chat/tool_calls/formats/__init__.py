"""This package says how each model writes tool calls.

`detection` learns a `printed_format`, the one spelling that a chat template prints. `spellings` widens it to the
patterns of a `call_format`, which the grammar and the parser both follow. `families` adds what no template shows.
"""
