"""Asks llama.cpp about devices, in a child process."""
