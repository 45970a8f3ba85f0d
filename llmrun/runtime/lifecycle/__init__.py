"""Decides what happens to a model: loading, requests, controls, reloads and failover.

Everything here is pure. `state_machine.transition` takes a state, a message and the time, and returns the next state
and a list of effects. Nothing here reads a clock, starts a thread, takes a lock or logs: `runtime/supervisor.py` does
that. Apart from `transition`, functions change the state that they are given, which is always its private copy.
"""
