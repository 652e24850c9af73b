"""Where the parts of a tensor live, and how they may move. Pure: no MPI and no tensor data."""
