"""Runs the command line as `python -m llmrun`."""

from llmrun.cli.main import main

main()
