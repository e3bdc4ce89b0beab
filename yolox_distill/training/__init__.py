"""The step, the loop around it, and their records. They are handed finished objects, never an Exp."""
