"""This package compares llmrun's prompts with llama-server's on all of llama.cpp's templates, for scripts/templates.

`chats` holds the requests, `renderers` asks each side, and `differences` lists those that are meant. They may use
`benchmarks` and any part of llmrun.
"""
