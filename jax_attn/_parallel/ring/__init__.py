"""Attention over a sequence that no device holds whole."""
