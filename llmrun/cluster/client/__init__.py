"""This package is the side that runs a model on workers' devices. It may use `pairing` and `wire`.

`pair` makes pairings, `probe` asks paired workers what they offer, and `registry` tracks which workers answer.
"""
