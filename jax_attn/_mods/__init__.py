"""Users' `score_mod` and `mask_mod` functions: `tracing/` turns one into a program, and `program/` transforms that."""
