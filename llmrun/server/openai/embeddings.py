"""Provides OpenAI's route for embeddings, and llama-server's for reranking, which is also Jina's and Cohere's."""

import base64
import struct
from typing import Any, Literal

import pydantic
from fastapi import Response

from llmrun import Pool
from llmrun.outputs import Results
from llmrun.server import limits
from llmrun.server.http import Body, Items, Json, json_response, post_route
from llmrun.server.reply_fields import reply_model_name, with_dimensions
from llmrun.server.request_fields import as_batch, value_of_synonyms
from llmrun.server.routing import Router


class EmbeddingsRequest(Body):
    """Holds the body of /v1/embeddings. The input is a text, a list of token ids, or a list of either."""

    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool = False
    user: str | None = None


class RerankRequest(Body):
    """Holds the body of /v1/rerank. A document is a text or has one as `text`, and `top_k` means `top_n`."""

    query: str
    documents: Items[str | dict[str, Any]] = pydantic.Field(max_length=limits.TEXTS)
    model: str | None = None
    top_n: int | None = pydantic.Field(None, ge=1)
    top_k: int | None = pydantic.Field(None, ge=1)
    return_documents: bool | None = None
    truncate: bool = False


def routes(pool: Pool) -> Router:
    router = Router()

    @post_route(router, "/v1/embeddings", EmbeddingsRequest)
    def embed(body: EmbeddingsRequest) -> Response:
        model = pool.get(body.model or None)
        vectors = model.embed(as_batch("input", body.input, limits.TEXTS), truncate=body.truncate)
        data = []
        for index, vector in enumerate(with_dimensions(vectors, body.dimensions)):
            embedding = _as_base64(vector) if body.encoding_format == "base64" else vector
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return json_response(_head(reply_model_name(model, body.model), vectors) | {"data": data})

    @post_route(router, "/v1/rerank", RerankRequest, ["/rerank", "/reranking", "/v1/reranking", "/v2/rerank"])
    def rerank(body: RerankRequest) -> Response:
        model = pool.get(body.model or None)
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
        top_n = value_of_synonyms("counts", {"top_n": body.top_n, "top_k": body.top_k})
        scores = model.rerank(body.query, texts, truncate=body.truncate)
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best_first[:top_n]:
            result: Json = {"index": index, "relevance_score": scores[index]}
            if body.return_documents:
                result["document"] = {"text": texts[index]}
            results.append(result)
        return json_response(_head(reply_model_name(model, body.model), scores) | {"results": results})

    return router


def _head(model_name: str, results: Results) -> Json:
    usage = {"prompt_tokens": results.prompt_tokens, "total_tokens": results.prompt_tokens}
    return {"object": "list", "model": model_name, "usage": usage}


def _as_base64(vector: list[float]) -> str:
    """Returns the vector's little-endian 32-bit floats in Base64."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
