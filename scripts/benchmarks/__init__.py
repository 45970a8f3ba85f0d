"""This package has the benchmarks of scripts/bench, and the emulated machines that scripts/faults and tests use too.

- `contests` is the main comparison with other servers, and `report` prints and plots it. `equal_flags` compares llmrun
  with llama-server when both have the same settings.
- `pipeline` compares llmrun over several workers with hand-tuned llama-server, and with an earlier commit that
  `baseline` exports. `pipeline_rows` describes its rows, and `scaling` plots two of them against the number of workers.
- `draft_model`, `embedding`, `empty_device_cache`, `placement`, `placement_sweep`, `prefix_cache`, `relay_cost`,
  `request_limits`, `structured_output` and `tunnel` each measure one feature.
- `workloads` makes requests, `client` times them, and `comparison` pairs the timings. A lap is one timed set of them.
- `reference` builds llama.cpp's programs. `servers`, `workers` and `machines` start processes on loopback.
  `emulated_link` puts a slow network between them, and `pacing` makes a worker as slow as a described device.

These modules may use any part of llmrun, and llmrun uses none of them.
"""
