"""The kernels between the products of a transformer that generates text."""
