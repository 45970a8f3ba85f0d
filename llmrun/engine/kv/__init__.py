"""This package tracks what the KV pool holds: the prefix cache, its checkpoints, and copies in RAM and on disk.

They reach llama.cpp only through `ModelRunner` and `DeviceCache`, so they are tested without weights.
"""
