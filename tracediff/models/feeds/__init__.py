"""The values that a model runs on."""
