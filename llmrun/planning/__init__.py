"""Makes a Plan: which device holds which part of a model, with what context.

In a child process, `planner.Planner` has `profile` measure and `search` decide. `drafter_choice` runs it with a drafter
and without, and `tuner` then sets the CPU's kernels. The other small children that ask llama.cpp a question,
`device_list` and `load_check`, live here too.

It may use `store`, `native`, `rpc`, `toolchain` and the packages below them. Only the child processes load `native`.
"""
