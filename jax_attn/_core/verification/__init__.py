"""Checks each GPU kernel on the user's own GPU, before it first serves there. docs/verification.md describes it."""
