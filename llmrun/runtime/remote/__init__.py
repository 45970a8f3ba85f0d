"""This package is `llmrun.connect`: a `Model` whose engine belongs to a running server.

`api.py` finds the server, and `model.py` sends each call over `connection.py`. `arguments.py` turns a call's arguments
into JSON, and `wire.py` defines what comes back. The other end is `server/python_api.py`.
"""
