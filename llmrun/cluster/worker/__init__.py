"""This package is `llmrun worker`, the side that offers its devices. It may use `pairing` and `wire`.

`paired_worker` answers clients, with a `session` for each load. `plain_worker` serves bare ggml RPC. Both run ggml in
child processes of `rpc_server`.
"""
