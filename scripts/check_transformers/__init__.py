"""Compares the models of transformers in PyTorch and through `flow.from_torch`."""
