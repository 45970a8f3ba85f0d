"""Picks a backend and builds llama.cpp. Standard library only, since it runs before anything is installed."""
