"""The engine for CUDA tensors, in Triton. `paired` and `all_pairs` are its patterns."""
