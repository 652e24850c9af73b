#!/usr/bin/env bash
# Runs the plain tests and the doctests, then the tests marked `mpi` on 1, 2, 3 and 4 ranks.
#
#   scripts/test.sh [pytest arguments]     paths are relative to the checkout
#   scripts/test.sh --quick                a few tests from each file, on 1 and 2 ranks
#   scripts/test.sh --nvidia [...]         tests/cuda with every path on, plain and on 2 ranks
#
# --nvidia installs NVIDIA's wheels. Without a GPU it runs the kernels on the CPU, which needs g++.
# TEST_RANKS="2 4" chooses the rank counts. TEST_SECONDS limits each run (default 1800).
set -euo pipefail
. "$(dirname -- "${BASH_SOURCE[0]}")/_env.sh"
if [ "${1:-}" = --nvidia ]; then
    shift
    use_environment test,nvidia
    export DISTRT_TEST_NVIDIA=1 TEST_RANKS=${TEST_RANKS:-2}
    set -- -o testpaths=tests/cuda "$@"
else
    use_environment test
fi
cd "$ROOT"
exec "$PYTHON" -m tests.suite "$@"
