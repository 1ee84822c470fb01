"""Weights with a scale for each group along a row, as `formats/groups.py` describes them."""
