"""This package speaks Anthropic's Messages API.

`routes` reads a body with `requests` and its blocks with `content`, and writes the reply with `replies`. The list of
models is `openai`'s, since both APIs have it at the same path. It may use the server's shared modules, and no other
dialect.
"""
