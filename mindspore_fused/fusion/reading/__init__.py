"""Finds out what a Cell of an unknown class computes."""
