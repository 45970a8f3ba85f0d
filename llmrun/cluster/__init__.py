"""Lending this machine's devices to others."""
