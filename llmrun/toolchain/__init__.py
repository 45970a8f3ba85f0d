"""This package picks a GPU backend, builds llama.cpp with RPC, and knows which build is in use.

`provision` decides when to build, and `builds` records the result. `backend`, `tools`, `source` and `wheel` are the
stages of a build. The package uses only the standard library, `llmrun.system` and `llmrun.errors`, since it runs before
anything is installed.
"""
