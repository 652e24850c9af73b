"""The passes, each of which improves a program in place."""
