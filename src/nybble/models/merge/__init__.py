"""Merging an adapter into its base model."""

from nybble.moved import forward_to

__getattr__ = forward_to("models.merge.lora", "MergeReport", "MergedModel", "merge_lora")
