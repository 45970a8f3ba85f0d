"""This package has the stress tests that take too long for scripts/test.

`faults` injects seeded faults into a cluster, for scripts/faults. `soak` keeps a server busy, for scripts/soak. They
may use `benchmarks` and any part of llmrun.
"""
