"""bitsandbytes' layers and parameters: adapters over ours that keep its attributes."""
