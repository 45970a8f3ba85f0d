"""This package holds the plain values that processes and packages exchange: devices, workers, plans and batches.

It may use `config`, `system` and `errors`.
"""
