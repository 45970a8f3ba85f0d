"""Speculative decoding lives here: the proposers of draft tokens, and the policy that decides how many to verify.

To add a proposer, subclass `Proposer` and list it in `bootstrap._proposers`. Proposers may read requests, but never
change them, and reach llama.cpp only through `ModelRunner`.
"""
