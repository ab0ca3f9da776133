"""Finding, loading and building models, and their inputs."""
