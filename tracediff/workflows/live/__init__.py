"""Comparing a trace with a backend that tracediff runs. Start with compare.py."""
