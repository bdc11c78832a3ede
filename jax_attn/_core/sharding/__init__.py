"""How a pass is divided over a mesh."""
