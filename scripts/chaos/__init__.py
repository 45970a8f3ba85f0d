"""Seeded faults under load, behind scripts/faults."""
