"""This package has the routes that are particular to llama-server: /completion, /infill, /slots, /props and others.

Those with the bodies of OpenAI's API, such as /apply-template and /rerank, are in `openai`. It may use the server's
shared modules, and no other dialect.
"""
