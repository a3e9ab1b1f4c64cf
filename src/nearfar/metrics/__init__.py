"""Each metric, written once as plain arithmetic that every engine runs."""
