"""The KV cache, its one writer, and attention to a cache as it is stored: paged, quantised or stacked by layer."""
