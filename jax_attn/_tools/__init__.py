"""The commands and the benchmark."""
