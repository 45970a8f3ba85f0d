"""Chooses a placement from a model's sizes and the devices' figures.

`choice.choose` goes by estimates, and `checked_choice` has its placements confirmed by dry loads. `context_length`
picks the context without timings, and `leftover_memory` the sequences, by the rule in `sequence_count`. `setup_search`
tries ubatch sizes, output devices, pipelining and experts in RAM, and `block_split` divides the blocks, all by the cost
model in `placement_cost`. That puts the steps of `step_time` into a pipeline, and has its sizes from `memory_cost`.

Everything here is pure: nothing reads a file, a clock or a socket. It may use `config` and `types`.
"""
