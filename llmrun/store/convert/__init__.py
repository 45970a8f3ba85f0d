"""Converts safetensors to GGUF without torch."""
