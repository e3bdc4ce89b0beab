"""Opening what a configuration names: datasets, trained networks and teachers."""
