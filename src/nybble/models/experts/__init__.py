"""Mixtures of experts whose fused weights are packed, in transformers and peft."""
