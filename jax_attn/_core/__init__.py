"""Derivative rules, primitives, one device's pass, and the choice of implementation."""
