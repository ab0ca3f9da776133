"""The HDF5 trace file; docs/trace-format.md specifies it."""
