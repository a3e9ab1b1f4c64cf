"""The engine for CUDA tensors, in Triton. `paired`, `all_pairs`, `logsumexp` and `search` are its patterns."""
