"""Makes a Plan: which device holds which part of a model, with what context.

`job.run` starts a child process, in which `planner.Planner` has `profile` measure and `search` decide. The other small
children that ask llama.cpp a question, `device_list` and `load_check`, live here too.

It may use `store`, `native`, `rpc`, `toolchain` and the packages below them. Only the child processes load `native`.
"""
