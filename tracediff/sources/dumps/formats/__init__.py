"""One reader a format. Each reads nothing until it is asked for a tensor."""
