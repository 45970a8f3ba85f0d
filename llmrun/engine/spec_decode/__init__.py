"""Speculative decoding: the proposers of draft tokens, and the policy that decides how many to verify."""
