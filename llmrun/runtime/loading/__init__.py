"""Loads a model, on a thread of its own: it finds room in the pool, makes the plan, and runs the engine process.

It may read a model's published state and post messages to its supervisor, and changes neither.
"""
