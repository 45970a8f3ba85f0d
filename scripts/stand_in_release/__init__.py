"""Tries the set-up from llama.cpp's archives without the real ones. `scripts/prebuilt` runs it.

`build` makes archives like the published ones, `server` is a mirror on loopback, `first_answer` times a fresh clone,
and `speed` compares the archive with llmrun's own build.
"""
