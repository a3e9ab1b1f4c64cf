"""The engines: `cpu`, `gpu` and `portable`, each with one module per pattern (see `job.Pattern`)."""
