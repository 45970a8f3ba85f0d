"""Lending this machine's devices to others, and reaching theirs."""
