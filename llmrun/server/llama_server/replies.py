"""Writes the replies of /completion and /infill, and the sampling settings that llama-server reports."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmrun import Chunk, Model, Reply, Stream
from llmrun.config.sampling_params import DEFAULTABLE, SamplingParams
from llmrun.outputs import Choice, Logprob
from llmrun.server.http import Json
from llmrun.server.reply_fields import MIN_LOGPROB, timings_of
from llmrun.server.reply_format import ReplyFormat

_ANY_SLOT = -1  # a client may send it back as `id_slot`


def generation_settings(sampling: SamplingParams, samplers: list[str]) -> Json:
    """Returns the settings under llama-server's names. It has none of the samplers that llmrun lacks."""
    n_predict = -1 if sampling.max_tokens is None else sampling.max_tokens
    # JSON has no infinity, so a ban is null.
    biases = [{"token": token, "bias": None if bias == -math.inf else bias} for token, bias in sampling.logit_bias]
    return {name: getattr(sampling, name) for name in DEFAULTABLE} | {
        "seed": -1 if sampling.seed is None else sampling.seed,
        "n_predict": n_predict,
        "max_tokens": n_predict,
        "n_probs": sampling.top_logprobs,
        "logit_bias": biases,
        "samplers": samplers,
    }


@dataclass(frozen=True)
class ReplyOptions:
    """Says what the results of one request hold besides what the model wrote."""

    model_name: str
    choices_per_prompt: int
    settings: Json
    prompts: Sequence[str]  # the text of each, or none for an infill, whose prompt only the engine has
    return_tokens: bool
    fields: Sequence[str]  # the paths to keep, or none for all


class CompletionFormat(ReplyFormat):
    """Writes one result for each choice of each prompt. A stream has an event for each token, and then the results."""

    def __init__(self, model: Model, streams: Sequence[Stream], options: ReplyOptions) -> None:
        self._model = model
        self._streams = streams
        self._options = options
        self._tokens_sent: Counter[int] = Counter()  # by a result's index

    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]:
        results = list(self._results(replies, is_streamed=False))
        return results[0] if len(results) == 1 else results

    def events(self, prompt_index: int, chunk: Chunk) -> Iterator[Json]:
        if not chunk.tokens:
            return
        index = prompt_index * self._options.choices_per_prompt + chunk.index
        self._tokens_sent[index] += len(chunk.tokens)
        yield {
            "index": index,
            **_output(chunk.text, chunk.tokens, chunk.logprobs),
            "stop": False,
            "id_slot": _ANY_SLOT,
            "tokens_predicted": self._tokens_sent[index],
            "tokens_evaluated": self._streams[prompt_index].prompt_tokens,
        }

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        return self._results(replies, is_streamed=True)

    def _results(self, replies: Sequence[Reply], is_streamed: bool) -> Iterator[Json]:
        options = self._options
        context = self._model.info().context
        for prompt_index, reply in enumerate(replies):
            shared = {
                "stop": True,
                "id_slot": _ANY_SLOT,
                "model": options.model_name,
                "generation_settings": options.settings | {"seed": reply.seed, "stream": is_streamed},
                "timings": timings_of(reply),
            }
            if options.prompts:
                shared["prompt"] = options.prompts[prompt_index]
            for index, choice in enumerate(reply.choices, prompt_index * options.choices_per_prompt):
                if is_streamed:
                    output = _output("", (), ())
                else:
                    output = _output(choice.text, choice.tokens if options.return_tokens else (), choice.logprobs)
                result = {"index": index, **output, **shared, **_ending(choice, reply.usage.prompt_tokens, context)}
                yield _selected(result, options.fields) if options.fields else result


def _output(text: str, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
    output: Json = {"content": text, "tokens": tokens}
    if logprobs:
        output["completion_probabilities"] = [
            _probability(each) | {"top_logprobs": list(map(_probability, each.top))} for each in logprobs
        ]
    return output


def _probability(token: Logprob) -> Json:
    logprob = token.logprob if math.isfinite(token.logprob) else MIN_LOGPROB
    return {"id": token.id, "token": token.text, "bytes": list(token.bytes), "logprob": logprob}


def _ending(choice: Choice, prompt_tokens: int, context: int) -> Json:
    """Returns how and where a choice ended."""
    has_hit_limit = choice.finish_reason == "length"
    return {
        "stop_type": "limit" if has_hit_limit else "word" if choice.stop else "eos",
        "stopping_word": choice.stop or "",
        "truncated": has_hit_limit and prompt_tokens + len(choice.tokens) >= context,
        "has_new_line": "\n" in choice.text,
        "tokens_evaluated": prompt_tokens,
        "tokens_predicted": len(choice.tokens),
        "tokens_cached": prompt_tokens + len(choice.tokens[:-1]),  # the last token is drawn, but never computed
    }


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """Returns the value at each path that exists, such as `timings/prompt_n`, under that whole path."""
    selected = {}
    for path in paths:
        value = result
        for key in path.split("/"):
            if not isinstance(value, dict) or key not in value:
                break
            value = value[key]
        else:
            selected[path] = value
    return selected
