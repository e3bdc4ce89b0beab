"""Whole jobs, which the command line and Python callers share."""
