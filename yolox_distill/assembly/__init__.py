"""From an Exp to the finished objects of a job. This is the only package that writes to an Exp."""
