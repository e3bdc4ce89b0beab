"""Keeping the images that a network is scored on apart from those that it learns from."""
