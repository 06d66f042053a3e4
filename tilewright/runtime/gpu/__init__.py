"""Running kernels on a GPU. Nothing here is imported for a CPU."""
