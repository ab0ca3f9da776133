"""Running a model in a runtime or through a command."""
