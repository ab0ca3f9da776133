"""The values that a model runs on. Start with make.py."""
