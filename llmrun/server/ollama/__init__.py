"""This package speaks Ollama's API.

`routes` reads a body with `requests`, which leaves its parts to `options` and `messages`. It writes a generated reply
with `replies`, and describes models with `model_cards`. `store_routes` pulls and deletes them, and `dialect` words
the errors. The package may use the server's shared modules, and no other dialect.
"""
