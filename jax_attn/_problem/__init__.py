"""The vocabulary that every layer shares: operands and their axes, options, and targets."""
