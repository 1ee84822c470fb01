"""Checking an installation: what is here, and whether it computes the right thing."""

from nybble.diagnostics.report import diagnose

__all__ = ["diagnose"]
