"""This package speaks Ollama's API.

`routes` reads a body with `requests`, writes a generated reply with `replies`, and describes models with `model_cards`.
It may use the server's shared modules, and no other dialect.
"""
