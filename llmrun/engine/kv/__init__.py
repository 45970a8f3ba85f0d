"""The KV cache: prefix sharing, checkpoints, and offloading to disk."""
