"""This package holds the constants of ggml's RPC protocol, and the probe of a plain worker.

It may use `types`, `config`, `system` and `errors`. Relaying RPC to paired workers is in `cluster`.
"""
