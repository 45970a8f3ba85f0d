"""Loading a model, on a thread of its own: room in the pool, the plan, and the engine process."""
