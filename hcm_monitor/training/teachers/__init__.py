"""The models that the network learns its origin from. None of them is stored."""
