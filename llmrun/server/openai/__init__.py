"""OpenAI's API: chat, completions, Responses, embeddings and models."""
