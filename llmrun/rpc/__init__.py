"""This package holds the constants and the framing of ggml's RPC protocol, and the probe of a plain worker.

It may use `types`, `config`, `system` and `errors`. Relaying RPC is in `cluster`.
"""
