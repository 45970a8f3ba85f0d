"""Works out the log probabilities that a request asks for, from the model's own logits before any sampler stage."""

import math

import numpy as np

from llmrun.engine.tokenizer import Tokenizer
from llmrun.outputs import Logprob
from llmrun.types.logits import Logits, top


def logprob_of(logits: Logits, token: int, alternatives: int, vocabulary: Tokenizer) -> Logprob:
    """Returns the token's log probability, with those of that many of the likeliest tokens."""
    peak = float(logits.max())
    log_total = peak + math.log(np.exp(logits - peak).sum())

    def entry(each: int, likeliest: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(each, vocabulary.piece(each)[0], float(logits[each]) - log_total, likeliest)

    if not alternatives:
        return entry(token)
    return entry(token, tuple(entry(each) for each in top(logits, alternatives).tolist()))
