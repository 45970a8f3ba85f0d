"""This package has the routes that are particular to llama-server: /tokenize, /detokenize, /props and /metrics.

Its /v1/rerank is in `openai.embeddings`. It may use the server's shared modules, and no other dialect.
"""
