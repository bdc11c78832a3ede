"""Finds a function's attention calls, and checks and times the candidates for each."""
