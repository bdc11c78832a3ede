"""`python -m jax_attn`. Each command is a module with `add_arguments` and `run`, whose docstring is its help."""
