"""Running a network in int8: choosing how, and simulating it in PyTorch."""
