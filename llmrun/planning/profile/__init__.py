"""Measures what the search needs: a model's sizes by dry loads, and the speeds of devices and links by timing them.

It may use `search`, `store` and `native`, and so runs in the planning child. The exception is `profile_cache`, which
loads no native code, and which the user's process reads too.
"""
