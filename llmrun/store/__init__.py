"""Models on disk and on the hub: names, downloads, GGUF headers and conversion."""
