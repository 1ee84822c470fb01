"""Finding, reading and writing stored models."""
