"""A training run: planning decides everything about it, and building constructs what the plan says."""
