"""The constants of ggml's RPC protocol, and the probe of a plain worker. It may use `types`."""
