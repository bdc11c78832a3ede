"""The description of an attention call: its operands, shapes, layout, options and passes. No kernel runs here."""
