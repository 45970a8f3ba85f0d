"""Provides /completion, which continues prompts, and /infill, which completes code at an editor's cursor."""

from collections.abc import Sequence

from fastapi import Response

from llmrun import ArgumentError, Model, Pool
from llmrun.config import checks
from llmrun.config.sampling_params import MAX_CHOICES
from llmrun.config.units import size
from llmrun.runtime.info import spec_of
from llmrun.runtime.local_model import stream_infill
from llmrun.server import limits
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, encode_json, post_route
from llmrun.server.llama_server.dialect import LlamaServerDialect
from llmrun.server.llama_server.replies import CompletionFormat, ReplyOptions, generation_settings
from llmrun.server.llama_server.requests import CompletionRequest, GenerationRequest, InfillRequest
from llmrun.server.prompts import check_choices, prompts_of
from llmrun.server.reply_fields import reply_model_name
from llmrun.server.request_record import requested_model
from llmrun.server.routing import Router
from llmrun.server.samplers import sampler_names


def routes(pool: Pool) -> Router:
    router = Router(dialect=LlamaServerDialect())

    @post_route(router, "/completion", CompletionRequest, ["/completions"])
    def completion(body: CompletionRequest) -> Response:
        model = requested_model(pool, body.model)
        samplers = sampler_names(body.samplers)
        prompts = prompts_of(model, "prompt", body.prompt, MAX_CHOICES)
        texts = [model.detokenize(each) if isinstance(each, list) else checks.text("prompt", each) for each in prompts]
        keywords, options = _prepare(model, body, samplers, texts)
        streams = [model.stream_completion(each, **keywords) for each in prompts]
        return GenerationResponse(streams, CompletionFormat(model, streams, options), is_streamed=bool(body.stream))

    @post_route(router, "/infill", InfillRequest)
    def infill(body: InfillRequest) -> Response:
        model = requested_model(pool, body.model)
        samplers = sampler_names(body.samplers, allow_infill=True)
        keywords, options = _prepare(model, body, samplers, ())
        keywords |= body.editor_arguments() | {"ends_when_unsure": "infill" in samplers}
        streams = [stream_infill(model, body.input_prefix, body.input_suffix, **keywords)]
        return GenerationResponse(streams, CompletionFormat(model, streams, options), is_streamed=bool(body.stream))

    return router


def _prepare(
    model: Model, body: GenerationRequest, samplers: list[str], prompts: Sequence[str]
) -> tuple[Json, ReplyOptions]:
    """Returns the checked keywords for the Python API, and what the results say besides what the model writes."""
    settings = body.settings(model, samplers)
    sampling = spec_of(model.info()).defaults.updated(settings)
    options = ReplyOptions(
        model_name=reply_model_name(model, body.model),
        choices_per_prompt=sampling.n,
        settings=generation_settings(sampling, samplers),
        prompts=prompts,
        return_tokens=bool(body.return_tokens),
        fields=body.response_fields or (),
    )
    _check_size(options)
    return settings | body.constraint(), options


def _check_size(options: ReplyOptions) -> None:
    """Bounds the number of results, and what they repeat of the request."""
    results = options.choices_per_prompt * max(1, len(options.prompts))
    check_choices(results)
    repeated = results * len(encode_json(options.settings))
    repeated += options.choices_per_prompt * sum(map(len, options.prompts))
    if repeated > limits.BODY_BYTES:
        raise ArgumentError(
            f"Each result repeats its prompt and the settings, which would take more than {size(limits.BODY_BYTES)} "
            "in all. Ask for fewer choices at a time."
        )
