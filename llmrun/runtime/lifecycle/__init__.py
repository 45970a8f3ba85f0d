"""The one owner of a model's state: loading, requests, controls, reloads and failover."""
