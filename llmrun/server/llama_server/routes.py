"""Provides llama-server's routes for tokens, vectors and a model's state, and joins those for completions to them."""

from typing import Any, Literal

import pydantic
from fastapi import HTTPException, Response

from llmrun import ArgumentError, Model, Pool
from llmrun.engine.protocol import SlotReport
from llmrun.runtime.info import spec_of
from llmrun.runtime.local_model import busy_slots, token_pieces
from llmrun.server import limits
from llmrun.server.http import Body, Items, Json, json_response, post_route
from llmrun.server.llama_server import completions
from llmrun.server.llama_server.dialect import LlamaServerDialect
from llmrun.server.llama_server.replies import generation_settings
from llmrun.server.prompts import prompts_of, tokens_of
from llmrun.server.request_record import noted, requested_model
from llmrun.server.routing import Router
from llmrun.server.samplers import DEFAULT_SAMPLERS


class TokenizeRequest(Body):
    """Holds the body of /tokenize. Its content is a text, or a list of texts and ids."""

    content: str | Items[str | int] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: str | None = None


class DetokenizeRequest(Body):
    """Holds the arguments of `Model.detokenize`."""

    tokens: Items[int] = pydantic.Field(default_factory=list)
    model: str | None = None


class EmbeddingRequest(Body):
    """Holds the body of /embedding. `content` is the older name of `input`."""

    input: Any = None
    content: Any = None
    embd_normalize: Literal[-1, 2] = 2  # none, or Euclidean
    model: str | None = None


def routes(pool: Pool) -> list[Router]:
    router = Router(dialect=LlamaServerDialect())
    released_router = Router()  # programs rely on these having errors in OpenAI's shape

    @post_route(released_router, "/tokenize", TokenizeRequest)
    def tokenize(body: TokenizeRequest) -> Response:
        model = requested_model(pool, body.model)
        parts = [body.content] if isinstance(body.content, str) else body.content
        tokens = tokens_of(model, "content", parts, add_special=body.add_special, parse_special=body.parse_special)
        if not body.with_pieces:
            return json_response({"tokens": tokens})
        pieces = zip(tokens, token_pieces(model, tokens), strict=True)
        return json_response({"tokens": [{"id": token, "piece": _text_or_bytes(piece)} for token, piece in pieces]})

    @post_route(released_router, "/detokenize", DetokenizeRequest)
    def detokenize(body: DetokenizeRequest) -> Response:
        return json_response({"content": requested_model(pool, body.model).detokenize(body.tokens)})

    @released_router.get("/props")
    def props(model: str | None = None) -> Response:
        return json_response(_props_of(requested_model(pool, model)))

    @post_route(router, "/embedding", EmbeddingRequest, ["/embeddings"])
    def embedding(body: EmbeddingRequest) -> Response:
        name, given = ("content", body.content) if body.input is None else ("input", body.input)
        if given is None:
            raise ArgumentError("The request has nothing to embed. Send `input` or `content`.")
        model = requested_model(pool, body.model)
        vectors = model.embed(prompts_of(model, name, given, limits.TEXTS), normalize=body.embd_normalize == 2)
        # An embedding is a list of vectors, since without pooling llama-server gives one for each token.
        return json_response([{"index": index, "embedding": [vector]} for index, vector in enumerate(noted(vectors))])

    @router.get("/slots")
    def slots(model: str | None = None, fail_on_no_slot: str = "") -> Response:
        chosen = requested_model(pool, model)
        busy = busy_slots(chosen)
        info = chosen.info()
        if fail_on_no_slot and len(busy) >= info.parallel:
            raise HTTPException(503, "There is no slot available. A request would wait for one.")
        states = [*map(_busy_slot, busy), *[{"is_processing": False}] * (info.parallel - len(busy))]
        return json_response([{"id": index, "n_ctx": info.context, **each} for index, each in enumerate(states)])

    return [router, released_router, completions.routes(pool)]


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _props_of(model: Model) -> Json:
    info = model.info()
    spec = spec_of(info)
    params = generation_settings(spec.defaults, DEFAULT_SAMPLERS)
    return {
        "default_generation_settings": {"n_ctx": info.context, "params": params},
        "total_slots": info.parallel,
        "model_alias": model.name,
        "model_path": str(info.path),
        "chat_template": info.chat_template,
        "bos_token": spec.header.special_tokens.get("bos_token", ""),
        "eos_token": spec.header.special_tokens.get("eos_token", ""),
        "modalities": {"vision": "vision" in info.capabilities, "video": False, "audio": False},
        "capabilities": list(info.capabilities),
        "endpoint_slots": True,
        "endpoint_metrics": True,
        "endpoint_props": False,  # they can't be changed by a POST
        "is_sleeping": model.status()["state"] == "unloaded",
    }


def _busy_slot(slot: SlotReport) -> Json:
    """Returns a slot's counts. It has no text and no settings, which are another client's."""
    next_token = {"has_next_token": True, "n_decoded": slot.completion_tokens, "n_remain": slot.remaining_tokens}
    return {
        "is_processing": True,
        "id_task": slot.request_id,
        "n_prompt_tokens": slot.prompt_tokens,
        "n_prompt_tokens_cache": slot.cached_tokens,
        "n_prompt_tokens_processed": min(slot.computed_tokens, slot.prompt_tokens) - slot.cached_tokens,
        "next_token": [next_token],
    }
