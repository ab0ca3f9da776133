"""Comparing several runs: the steps of a generation, or one run for each set of inputs."""
