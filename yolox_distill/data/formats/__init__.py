"""One reader for each annotation format, and what they share to find and decode files."""
