#!/usr/bin/env bash
# Trains a small GPT on several ranks, and prints a sample of its text. --help lists the options.
set -euo pipefail
. "$(dirname -- "${BASH_SOURCE[0]}")/_env.sh"
use_environment
exec "$PYTHON" "$ROOT/scripts/examples/demo_options.py" "$@"
