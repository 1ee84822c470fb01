"""Taking steps: the settings of each parameter, its state, and the batches that kernels get."""
