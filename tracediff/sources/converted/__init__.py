"""A converted model as a Source. Start with source.py; pairing.py matches the models' tensors."""
