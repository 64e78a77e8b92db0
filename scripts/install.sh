#!/bin/sh
# Install GPL and its development tools into .venv. PYTHON chooses the interpreter, and EXTRAS the extras.
set -eu
cd "$(dirname "$0")/.."

# LeRobot needs Python 3.12 or later. pyenv's are named by path, since its shims hide all but the selected one.
find_python() {
    for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[23].*/bin/python python3.13 python3; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 12), (3, 13)])' 2>/dev/null; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    echo 3.12  # There is none, so uv downloads it.
}

uv=$(command -v uv || echo .venv/uv/bin/uv)
if [ ! -x "$uv" ]; then
    echo "Installing uv into .venv"
    python3 -m pip install --quiet --disable-pip-version-check --target .venv/uv uv ||
        { python3 -m venv .venv/uv && .venv/uv/bin/pip install --quiet uv; }
fi
[ -x .venv/bin/python ] || "$uv" venv --allow-existing --python "${PYTHON:-$(find_python)}" .venv
# Compiled bytecode halves the time that every later command takes to start.
"$uv" pip install --python .venv --compile-bytecode --constraints constraints.txt --editable ".[${EXTRAS:-dev}]"
