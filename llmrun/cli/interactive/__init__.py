"""This package is the interactive side of `llmrun chat`: the REPL, its line editor, and the rendering of replies."""
