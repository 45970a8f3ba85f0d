"""This package gets llama.cpp with RPC and a GPU backend, and knows which build is in use.

`provision` decides when to get one, and `builds` records the result. `archives`, `mirror` and `prebuilt` choose, fetch
and check a published archive. `backend`, `tools`, `source` and `wheel` are the stages of compiling. No module
may import another project's package at its top, since a clone's set-up runs before anything is installed.
"""
