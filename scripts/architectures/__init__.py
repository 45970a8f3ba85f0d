"""This package is the sweep over all of llama.cpp's architectures, for scripts/archs.

`tiny_models` has llama.cpp write the models, and asks llama-server. `conversations` makes the requests, and `checks`
loads each model and judges the replies. They may use `benchmarks` and any part of llmrun.
"""
