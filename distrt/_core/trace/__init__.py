"""The events that report each transfer, with its line of code and its reason."""
