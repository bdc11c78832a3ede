"""Checks each GPU kernel on the user's own GPU, before its first use. See docs/reference/verification.md."""
