"""This package holds the plain values that processes and packages exchange: devices, workers, plans, batches, images.

It may use `config`, `system` and `errors`.
"""
