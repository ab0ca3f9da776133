"""Reading what a backend wrote; docs/dumps.md describes the formats, names and conventions."""
