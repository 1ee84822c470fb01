"""Faster fine-tuning in less memory, by giving modules of a transformers model a new `forward`."""
