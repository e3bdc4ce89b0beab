"""Reading and writing checkpoints. Loading one never runs code."""
