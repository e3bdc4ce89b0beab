"""The frozen teacher and its kinds."""
