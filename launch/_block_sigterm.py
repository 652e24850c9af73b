"""Runs a command with SIGTERM blocked. This file is run by its path.

    python _block_sigterm.py command [arguments]

A scheduler sends SIGTERM to every process of a job. Open MPI's mpiexec and its daemons would answer
by killing the ranks within two seconds, whatever the grace period.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.execvp(sys.argv[1], sys.argv[1:])
