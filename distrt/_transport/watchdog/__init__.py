"""Handshakes and waiting, which turn divergence and deadlock into errors."""
