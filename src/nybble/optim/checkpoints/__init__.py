"""Optimizer state to and from the forms that bitsandbytes and PyTorch save."""
