"""The `distrt` command. Its process never imports distrt and never initialises MPI.

    launcher (_job) -> mpiexec -> one supervisor per rank (_supervisor) -> script (_runner)

mpiexec places the supervisors and wires MPI up. Output, signals and failures travel between the
launcher and the supervisors, so they behave alike under every MPI.
"""
