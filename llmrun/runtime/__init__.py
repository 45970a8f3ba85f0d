"""This package is the Python API, which runs in the user's process. It loads no native code.

`model.py`, `pool.py` and `stream.py` are what users hold. They send messages to a model's `supervisor.py`, which runs
the pure state machine of `lifecycle/`, and has `loading/` and `background_jobs.py` do the slow work.
`remote/` has a Model that sends its calls to a running server instead.
"""
