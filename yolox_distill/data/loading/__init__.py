"""From an annotation table to training batches."""
