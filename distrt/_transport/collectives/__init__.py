"""The transfers, and their routes: MPI, NCCL and staging through the host."""
