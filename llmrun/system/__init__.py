"""This package wraps what llmrun needs of the operating system: child processes, folders, RAM, sockets and downloads.

It may use only `errors`.
"""
