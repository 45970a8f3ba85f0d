"""This package decides who is trusted, for both sides: keys, pairing codes, stored peers and mDNS. It may use `wire`.

Connections are TLS 1.3 with a pinned, self-signed certificate on each side. The pairing code tells the client which
certificate is the worker's, and the secret in it lets the client register its own.
"""
