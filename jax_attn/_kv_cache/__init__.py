"""Attention to caches as they are stored: paged, quantised, stacked by layer, and for ragged batches."""
