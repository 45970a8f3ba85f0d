"""BERT's forward pass in numpy, on the published weights and with their own tokenizer."""

import json
import math

import numpy as np
from tokenizers import Tokenizer

from llmrun.store.convert.safetensors import read_tensors
from llmrun.store.hub import cached


class Bert:
    def __init__(self, repo):
        folder = cached(repo).folder
        self._config = json.loads((folder / "config.json").read_text())
        self._weights = {k.removeprefix("bert."): v for k, v in read_tensors(folder / "model.safetensors").items()}
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def vector(self, text):
        mean = self._states(text).mean(0)
        return mean / np.linalg.norm(mean)

    def score(self, query, text):
        return float(self._linear("classifier", np.tanh(self._linear("pooler.dense", self._states(query, text)[0])))[0])

    def _states(self, *texts):
        encoding, heads = self._tokenizer.encode(*texts), self._config["num_attention_heads"]
        rows = {"word": encoding.ids, "token_type": encoding.type_ids, "position": list(range(len(encoding.ids)))}
        x = sum(self._weights[f"embeddings.{name}_embeddings.weight"][ids] for name, ids in rows.items())
        x = self._norm("embeddings", x)
        for block in (f"encoder.layer.{each}" for each in range(self._config["num_hidden_layers"])):
            q, k, v = (
                self._linear(f"{block}.attention.self.{name}", x).reshape(len(x), heads, -1).swapaxes(0, 1)
                for name in ("query", "key", "value")
            )
            scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
            x = self._norm(f"{block}.attention.output", x + self._linear(f"{block}.attention.output.dense", mixed))
            wide = self._linear(f"{block}.intermediate.dense", x)
            wide = wide * (1 + np.vectorize(math.erf, otypes="f")(wide / math.sqrt(2))) / 2
            x = self._norm(f"{block}.output", x + self._linear(f"{block}.output.dense", wide))
        return x

    def _linear(self, name, x):
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]
