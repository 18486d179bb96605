"""Tuned plain-XLA forms, for the ops where those differ from the reference."""
