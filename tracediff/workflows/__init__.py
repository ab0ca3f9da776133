"""The jobs behind the commands and the Python API. Start with compare.py."""
