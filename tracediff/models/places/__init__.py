"""Where a model lies: a file, a model folder, the hub, or built in."""
