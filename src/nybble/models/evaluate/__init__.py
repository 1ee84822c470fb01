"""Measuring how far a model is from another."""
