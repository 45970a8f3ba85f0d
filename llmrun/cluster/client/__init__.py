"""This package is the side that runs a model on workers' devices. It may use `pairing` and `wire`.

`pair` makes pairings, `probe` asks paired workers what they offer, `registry` tracks which workers answer, and `tunnel`
carries an engine's RPC to the paired ones.
"""
