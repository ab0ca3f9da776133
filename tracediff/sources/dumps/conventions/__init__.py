"""How a dump's types and shapes differ from the model's, learnt from several tensors."""
