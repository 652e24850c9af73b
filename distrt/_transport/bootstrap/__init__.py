"""Starting and ending MPI."""
