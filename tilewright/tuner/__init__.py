"""Finding fast schedules for kernels. It knows nothing of graphs."""
