"""The child process that runs a model: one decode loop, and all that it needs."""
