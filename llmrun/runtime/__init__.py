"""The Python API, in the user's process: loading, requests, and the supervision of engines."""
