"""This package gets from a model's name to a GGUF file, and reads that file's header.

`library` and `references` say what a name means, `client_names` what one from a server's client does, and
`model_files` which of a repository's files are the model. `fetch` downloads from the `hub`, or has `convert` make a
GGUF of safetensors, and `preview` lets the planner size a model before either. `gguf_kinds` and `ollama_layouts` say
why a sound file can't be run. `records` and `downloads` list what llmrun has stored, for `removal`. `heads` and
`draft_models` find a model's drafter, and `prefix_files` holds the prefix cache's files. The package may use
`toolchain` and the layers below it, and `native` in the converter's process.
"""
