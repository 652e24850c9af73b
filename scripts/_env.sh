# Source this from bash, then call `use_environment [extras]`, as in `use_environment test,lint`.
# It makes or reuses .venv, installs the project there, and puts .venv/bin first on PATH.
# ROOT is the checkout and PYTHON the environment's interpreter. The working folder does not change.

ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=$ROOT/.venv
PYTHON=$VENV/bin/python

_fail() {
    echo "error: $*" >&2
    exit 1
}

_is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

_make_venv() {
    local python
    for python in python3 python python3.14 python3.13 python3.12 python3.11; do
        _is_recent_python "$python" || continue
        echo "Making $VENV" >&2
        "$python" -m venv "$VENV" >&2 && return
        rm -rf "$VENV"
        _fail "$python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
    done
    _fail "distrt needs Python 3.11 or later, and none is on PATH."
}

use_environment() {
    local extras=${1:-} wanted extra stale=
    [ -e "$VENV" ] || _make_venv
    _is_recent_python "$PYTHON" ||
        _fail "$VENV has no working Python 3.11 or later. Remove that folder and run this again."

    # One stamp for each extra. It holds the checkout's path too, which an editable install records.
    wanted="$(cat "$ROOT/setup.cfg" "$ROOT/pyproject.toml" | cksum) $ROOT"
    for extra in base ${extras//,/ }; do
        [ "$(cat "$VENV/.installed-$extra" 2>/dev/null)" = "$wanted" ] || stale=1
    done
    if [ -n "$stale" ]; then
        echo "Installing distrt${extras:+[$extras]} into $VENV" >&2
        "$PYTHON" -c 'import pip' 2>/dev/null || "$PYTHON" -m ensurepip >&2
        if ! (cd "$ROOT" && "$PYTHON" -m pip install -e ".${extras:+[$extras]}") \
            >"$VENV/install.log" 2>&1; then
            tail -n 20 "$VENV/install.log" >&2
            _fail "pip could not install distrt. Its whole output is in $VENV/install.log."
        fi
        for extra in base ${extras//,/ }; do
            echo "$wanted" >"$VENV/.installed-$extra"
        done
    fi
    # pip does not compile an editable install, and with PYTHONDONTWRITEBYTECODE no import would.
    "$PYTHON" -m compileall -q "$ROOT/distrt" "$ROOT/launch" >/dev/null || true
    export PATH="$VENV/bin:$PATH"
}
