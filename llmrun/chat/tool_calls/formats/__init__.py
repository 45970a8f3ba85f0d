"""This package says how each model writes tool calls.

`detection` learns a `printed_format`, the one spelling that a chat template prints, and `known_formats` has those that
can't be learnt. `spellings` turns it into the patterns of a `call_format`, which the grammar and the parser both
follow. `variants` adds what any model may write instead, and `families` what only some do.
"""
