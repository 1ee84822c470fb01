"""Functions and call forms that bitsandbytes has dropped, as adapters over the same ops."""
