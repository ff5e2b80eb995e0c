"""A trained model in numpy: input encoding, the forward pass, and the model folder."""
