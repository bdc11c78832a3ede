"""The implementations: each runs a pass on one device."""
