"""The routes that are particular to llama-server."""
