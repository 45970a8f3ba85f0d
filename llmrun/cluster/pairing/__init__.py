"""Certificates, pairing codes and discovery, which both sides need. It may use `wire`."""
