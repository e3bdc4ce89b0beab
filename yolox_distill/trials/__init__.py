"""What `compare` and `auto` share: a set of runs, and the verdict on them."""
