"""The one comparison: scan, replay, explain."""
