"""This package reads a reply's text while it is still being written, for the engine and the user's process alike.

`patterns` matches regular expressions on unfinished text, and `reply_parts` tells reasoning, answer and calls apart.

It uses no other package.
"""
