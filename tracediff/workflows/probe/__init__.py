"""Running a probe on a backend. Start with run.py."""
