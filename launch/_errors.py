"""The error that the command prints without a traceback."""


class LaunchError(Exception):
    """A problem with the user's input or installation. The message includes the remedy."""
