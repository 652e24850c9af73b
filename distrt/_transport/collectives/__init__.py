"""The algorithms behind `MpiTransport`, and their routes: MPI, NCCL and host staging."""
