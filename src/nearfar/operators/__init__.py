"""The public functions: their arguments, shapes and result types."""
