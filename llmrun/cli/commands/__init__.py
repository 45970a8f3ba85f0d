"""This package has one module for each command, or for a few that belong together.

A command's docstring is its text in `--help` and in docs/options.md, so it speaks to the user.
"""
