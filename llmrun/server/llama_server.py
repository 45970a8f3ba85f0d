"""llama-server's routes for tokens."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from llmrun import Pool
from llmrun.server.wire import Body, blocking, json_response, read_body


class TokenizeRequest(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: Literal[False] = False
    model: str | None = None


class DetokenizeRequest(Body):
    tokens: list[int]
    model: str | None = None


def routes(pool: Pool) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeRequest)
        flags = {"add_special": body.add_special, "parse_special": body.parse_special}
        return json_response({"tokens": await blocking(lambda: pool.get(body.model).tokenize(body.content, **flags))})

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeRequest)
        return json_response({"content": await blocking(lambda: pool.get(body.model).detokenize(body.tokens))})

    return router
