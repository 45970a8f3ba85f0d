"""This package defines what travels between a client and a paired worker. It uses no other part of `cluster`.

Each connection starts with JSON `messages`. One that carries RPC goes on with ggml's frames, in a stream from which
`weight_dedup` leaves out the weights that the worker has, as in its `weight_cache`. `top_logits` adds two commands.
"""
