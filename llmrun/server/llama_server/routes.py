"""Provides llama-server's routes for tokens, properties and metrics."""

from typing import Literal

from fastapi import Response

from llmrun import Pool
from llmrun.server.http import Body, Items, json_response, post_route
from llmrun.server.llama_server.metrics import metrics_of
from llmrun.server.prompts import tokens_of
from llmrun.server.routing import Router


class TokenizeRequest(Body):
    """Holds the arguments of `Model.tokenize`."""

    content: str | Items[str | int] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: Literal[False] = False
    model: str | None = None


class DetokenizeRequest(Body):
    """Holds the arguments of `Model.detokenize`."""

    tokens: Items[int]
    model: str | None = None


def routes(pool: Pool) -> Router:
    router = Router()

    @post_route(router, "/tokenize", TokenizeRequest)
    def tokenize(body: TokenizeRequest) -> Response:
        model = pool.get(body.model)
        parts = [body.content] if isinstance(body.content, str) else body.content
        tokens = tokens_of(model, "content", parts, add_special=body.add_special, parse_special=body.parse_special)
        return json_response({"tokens": tokens})

    @post_route(router, "/detokenize", DetokenizeRequest)
    def detokenize(body: DetokenizeRequest) -> Response:
        return json_response({"content": pool.get(body.model).detokenize(body.tokens)})

    @router.get("/props")
    def props(model: str | None = None) -> Response:
        chosen = pool.get(model)
        info = chosen.info()
        return json_response(
            {
                "default_generation_settings": {"n_ctx": info.context},
                "total_slots": info.parallel,
                "model_alias": chosen.name,
                "model_path": str(info.path),
                "chat_template": info.chat_template,
                "modalities": {"vision": False, "audio": False},
                "capabilities": list(info.capabilities),
                "is_sleeping": chosen.status()["state"] == "unloaded",
            }
        )

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(metrics_of(pool.status()), media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
