"""This package speaks OpenAI's API.

`routes` has chat completions, completions, Responses and the list of models. The first two are read by `requests` and
written by `replies`, and Responses by `responses_requests` and `responses_replies`. `embeddings` has embeddings and
reranking. It may use the server's shared modules, and no other dialect.
"""
