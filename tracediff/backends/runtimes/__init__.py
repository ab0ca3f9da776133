"""Live runtimes, one lazily imported file each."""
