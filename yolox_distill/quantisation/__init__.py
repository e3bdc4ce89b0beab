"""Running a network's convolutions in int8: choosing how, and simulating it in PyTorch."""
