"""This package offers a machine's devices to others, and reaches theirs, through llama.cpp's RPC backend.

A plain worker is ggml's RPC server on an open port. A paired worker sits behind a TLS tunnel:

    engine -> loopback -> relay -> TLS -> worker/session.py -> loopback -> worker/rpc_server.py

`client` and `relay` are one side and `worker` is the other, and the sides never import each other. Both may use
`pairing`, which decides who is trusted, and `wire`, which defines what travels. The package may use `planning` and the
layers below it.
"""
