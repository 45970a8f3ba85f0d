"""This package converts the safetensors of a Llama, a SmolVLM or a BERT to GGUF, without torch.

`hf_config`, `bert_config` and `tokenizer_kind` say whether a model can be converted exactly, and are light enough for
the user's process. That sends a `job` to the child process of `converter`, where the rest runs. Only that child may use
`llmrun.native`.
"""
