"""Running `build` once to get a program, and finding that program again for later calls."""
