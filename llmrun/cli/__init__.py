"""This package is the `llmrun` command. It is the top layer, and may use every other package but `native`.

`main.py` lists the commands, which live in `commands/`. Each imports what it needs when it runs, which keeps `--help`
quick. A command's result goes to standard output, and all else to standard error.
"""
