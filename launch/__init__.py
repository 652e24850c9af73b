"""The `distrt` command."""
