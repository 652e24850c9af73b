#!/usr/bin/env bash
# Runs the plain tests and the doctests, then the tests marked `mpi` on 1, 2, 3 and 4 ranks.
#
#   scripts/test.sh [pytest arguments]     paths are relative to the checkout
#
# TEST_RANKS="2 4" chooses the rank counts. TEST_SECONDS limits each run (default 900).
set -euo pipefail
. "$(dirname -- "${BASH_SOURCE[0]}")/_env.sh"
use_environment test
cd "$ROOT"
exec "$PYTHON" -m tests.suite "$@"
