"""The engine lives here: the child process that runs one model, with one decode loop and all that it needs.

A command comes in through `input_processor`, and a step goes from `core` through `scheduler` and `model_runner` to
`request` and `output_buffer`. Images take a detour through `vision`. The engine may use `native`, and the relay of
`cluster`. The parent imports only `protocol`, which doesn't.
"""
