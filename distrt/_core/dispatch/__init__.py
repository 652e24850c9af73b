"""The path of one op: its declaration, its cached plan, autocast and `apply`."""
