"""This package offers a machine's devices to others, and reaches theirs, through llama.cpp's RPC backend.

A plain worker is ggml's RPC server on an open port. A paired worker sits behind a TLS tunnel:

    engine -> loopback -> client/tunnel_process.py -> TLS -> worker/session.py -> loopback -> worker/rpc_server.py

`client` and `worker` are the two sides, and never import each other. Both may use `pairing`, which decides who is
trusted, and `wire`, which defines what travels. The package may use `planning` and the layers below it.
"""
