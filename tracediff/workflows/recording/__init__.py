"""The inputs and the runs of a recording."""
