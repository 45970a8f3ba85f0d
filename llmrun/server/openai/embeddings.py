"""Provides OpenAI's route for embeddings, and llama-server's for reranking, which is also Jina's and Cohere's."""

import base64
import struct
from typing import Any, Literal

import pydantic
from fastapi import Response

from llmrun import ArgumentError, Model, Pool
from llmrun.outputs import Results
from llmrun.server import limits
from llmrun.server.dialects import EmbeddingsDialect
from llmrun.server.http import Body, Items, Json, json_response, post_route
from llmrun.server.prompts import prompts_of
from llmrun.server.reply_fields import reply_model_name, with_dimensions
from llmrun.server.request_fields import supported_fields, value_of_synonyms
from llmrun.server.request_record import noted, requested_model
from llmrun.server.routing import Router


class _PoolingRequest(Body):
    """Holds what requests to embed and to rerank share."""

    model: str | None = None
    truncate: bool | Literal["END", "NONE"] | None = None  # the words are Cohere's and NVIDIA's
    truncate_prompt_tokens: int | None = pydantic.Field(None, ge=-1)  # vLLM's; -1 is the context
    user: str | None = None

    def truncates(self, model: Model) -> bool:
        """Returns whether to cut a text that exceeds the context. Raises ArgumentError if asked to cut sooner."""
        length = self.truncate_prompt_tokens
        if length is not None and 0 <= length < model.context:
            raise ArgumentError(
                f"truncate_prompt_tokens is {length}, but llmrun cuts texts only at the context, {model.context}. Give "
                f"-1, or start llmrun with -c {length}."
            )
        return length is not None or self.truncate in (True, "END")


class EmbeddingsRequest(_PoolingRequest):
    """Holds the body of /v1/embeddings."""

    input: Any = pydantic.Field(validation_alias=pydantic.AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None  # vLLM's
    embd_normalize: Literal[-1, 2] | None = None  # llama-server's: none, or Euclidean


class RerankRequest(_PoolingRequest):
    """Holds the body of /v1/rerank. A document is a text or has one as `text`, and `top_k` means `top_n`.

    A request that has `texts` for `documents` is in the form of Text Embeddings Inference, and so is its reply.
    """

    query: str
    documents: Items[str | dict[str, Any]] | None = pydantic.Field(None, max_length=limits.TEXTS)
    texts: Items[str] | None = pydantic.Field(None, max_length=limits.TEXTS)
    top_n: int | None = pydantic.Field(None, ge=0)  # 0 is all, as in vLLM
    top_k: int | None = pydantic.Field(None, ge=0)
    return_documents: bool | None = None
    return_text: bool | None = None

    def candidates(self) -> list[Any]:
        """Returns the texts to score."""
        documents = value_of_synonyms("lists", {"documents": self.documents, "texts": self.texts})
        if documents is None:
            raise ArgumentError("The request has nothing to score. Send `documents`.")
        return [
            supported_fields(each, ("text",), where="documents[]").get("text") if isinstance(each, dict) else each
            for each in documents
        ]


class LlamaServerRerankRequest(RerankRequest):
    """Holds the body of /rerank, where llama-server refuses an empty list."""

    documents: Items[str | dict[str, Any]] | None = pydantic.Field(None, min_length=1, max_length=limits.TEXTS)


def routes(pool: Pool) -> Router:
    router = Router(dialect=EmbeddingsDialect())

    @post_route(router, "/v1/embeddings", EmbeddingsRequest)
    def embed(body: EmbeddingsRequest) -> Response:
        model = requested_model(pool, body.model)
        normalizes = body.normalize is not False and body.embd_normalize != -1
        if body.dimensions is not None and not normalizes:
            raise ArgumentError("A vector that is cut to dimensions is always normalised. Leave one of them out.")
        texts = prompts_of(model, "input", body.input, limits.TEXTS)
        vectors = noted(model.embed(texts, normalize=normalizes, truncate=body.truncates(model)))
        data = []
        for index, vector in enumerate(with_dimensions(vectors, body.dimensions)):
            embedding = _as_base64(vector) if body.encoding_format == "base64" else vector
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return json_response(_head(reply_model_name(model, body.model), vectors) | {"data": data})

    def rerank(body: RerankRequest) -> Response:
        model = requested_model(pool, body.model)
        texts = body.candidates()
        top_n = value_of_synonyms("counts", {"top_n": body.top_n, "top_k": body.top_k}) or None
        scores = noted(model.rerank(body.query, texts, truncate=body.truncates(model)))
        results = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]:
            result: Json = {"index": index, "score" if body.texts is not None else "relevance_score": scores[index]}
            if body.return_documents:
                result["document"] = {"text": texts[index]}
            if body.return_text:
                result["text"] = texts[index]
            results.append(result)
        if body.texts is not None:
            return json_response(results)
        return json_response(_head(reply_model_name(model, body.model), scores) | {"results": results})

    post_route(router, "/v1/rerank", RerankRequest, ["/v2/rerank"])(rerank)
    post_route(router, "/rerank", LlamaServerRerankRequest, ["/reranking", "/v1/reranking"])(rerank)
    return router


def _head(model_name: str, results: Results) -> Json:
    usage = {"prompt_tokens": results.prompt_tokens, "total_tokens": results.prompt_tokens}
    return {"object": "list", "model": model_name, "usage": usage}


def _as_base64(vector: list[float]) -> str:
    """Returns the vector's little-endian 32-bit floats in Base64."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
