"""OpenAI's route for embeddings, and llama-server's for reranking, which is also Jina's and Cohere's."""

import base64
import math
import struct
from typing import Any, Literal

import pydantic
from fastapi import APIRouter, Response

from llmrun import ArgumentError, Pool
from llmrun.config.checks import integer
from llmrun.outputs import Results
from llmrun.server import limits
from llmrun.server.http import Body, Items, Json, json_response, name_for, posted
from llmrun.server.openai.requests import several
from llmrun.server.request_fields import agreed


class EmbeddingsRequest(Body):
    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool = False
    user: str | None = None


class RerankRequest(Body):
    query: str
    documents: Items[str | dict[str, Any]] = pydantic.Field(max_length=limits.TEXTS)
    model: str | None = None
    top_n: int | None = pydantic.Field(None, ge=1)
    top_k: int | None = pydantic.Field(None, ge=1)
    return_documents: bool | None = None
    truncate: bool = False


def routes(pool: Pool) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @posted(router, "/embeddings", EmbeddingsRequest)
    def embed(body: EmbeddingsRequest) -> Response:
        model = pool.get(body.model or None)
        vectors = model.embed(several("input", body.input, limits.TEXTS), truncate=body.truncate)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": _packed(each) if body.encoding_format == "base64" else each,
            }
            for index, each in enumerate(shortened(vectors, body.dimensions))
        ]
        return json_response({**_head(name_for(model, body.model), vectors), "data": data})

    @posted(router, "/rerank", RerankRequest)
    def rerank(body: RerankRequest) -> Response:
        model = pool.get(body.model or None)
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
        count = agreed("counts", {"top_n": body.top_n, "top_k": body.top_k})
        scores = model.rerank(body.query, texts, truncate=body.truncate)
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index, score in sorted(enumerate(scores), key=lambda each: -each[1])
        ]
        return json_response({**_head(name_for(model, body.model), scores), "results": results[:count]})

    return router


def shortened(vectors: list[list[float]], dimensions: int | None) -> list[list[float]]:
    if dimensions is None or not vectors:
        return vectors
    if integer("dimensions", dimensions, 1) > len(vectors[0]):
        raise ArgumentError(f"dimensions is {dimensions}, but this model's vectors have {len(vectors[0])}. Lower it.")
    starts = [(each[:dimensions], math.hypot(*each[:dimensions]) or 1) for each in vectors]
    return [[value / length for value in start] for start, length in starts]


def _head(name: str, results: Results) -> Json:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), results.prompt_tokens)
    return {"object": "list", "model": name, "usage": usage}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
