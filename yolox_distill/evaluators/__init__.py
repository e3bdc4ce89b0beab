"""Running a detector over a split, and scoring what it finds."""
