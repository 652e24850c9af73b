"""Tensors, dispatch and autograd."""
