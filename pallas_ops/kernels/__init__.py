"""Kernel bodies and their launches: the only code that imports Pallas."""
