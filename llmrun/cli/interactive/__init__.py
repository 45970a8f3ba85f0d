"""This package is the interactive side of `llmrun chat`: the REPL, its model, its saved chats and its rendering."""
