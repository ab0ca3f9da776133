"""Comparing a trace with a converted model. Start with compare.py."""
