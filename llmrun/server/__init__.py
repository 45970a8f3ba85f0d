"""The HTTP server: thin adapters over the Python API."""
