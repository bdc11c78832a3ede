"""Attention over a sequence that is split across devices: ring attention, in natural or zigzag order, and Ulysses."""
