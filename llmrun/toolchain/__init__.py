"""This package gets llama.cpp with RPC and a GPU backend, and knows which build is in use.

`provision` decides when to get one, `selection` which, and `builds` records the result. `archives`, `mirror` and
`prebuilt` list, fetch and check the published archives. `backend`, `tools`, `source` and `wheel` compile.

No module may import another project's package at its top, since a clone's set-up runs before anything is installed.
"""
