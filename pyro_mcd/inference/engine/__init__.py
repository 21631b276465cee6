"""Running steps fast: batches, noise, tracing, compiling and CUDA graphs."""
