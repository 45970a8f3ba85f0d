"""The steps of embedding and reranking models."""
