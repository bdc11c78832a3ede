"""Programs: what is left of a user's function for a kernel to compute at each score."""
