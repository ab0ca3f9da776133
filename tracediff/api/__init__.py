"""The wiring behind the Python API and the commands."""
