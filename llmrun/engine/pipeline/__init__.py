"""Pipeline parallelism lives here: how many steps are in flight over the workers, and how large each is.

`step_times` learns what steps cost, and `policy` decides from that. Neither knows of requests or of llama.cpp.
"""
