#!/bin/sh
# Usage: create_venv.sh PYTHON
# Creates .venv with the interpreter PYTHON. If that cannot create one, uv supplies the version in .python-version.
set -eu
cd "$(dirname "$0")/.."
python=$1
version=$(cat .python-version)

# Running it also detects a pyenv shim with no interpreter behind it, and a Debian Python without python3-venv.
if "$python" -c 'import ensurepip' 2> /dev/null; then
    exec "$python" -m venv .venv
fi

echo "$python is missing or cannot create a virtual environment. Getting Python $version through uv." >&2
uv=$(command -v uv || echo "$PWD/.uv/bin/uv")
if [ ! -x "$uv" ]; then
    uv_directory=$PWD/.uv
    # Inside the project, .python-version would make pyenv's python3 resolve to the missing version.
    (
        cd /
        if python3 -c 'import ensurepip' 2> /dev/null; then
            python3 -m venv "$uv_directory" && "$uv_directory/bin/pip" install -q uv
        else
            python3 -m pip install -q --target "$uv_directory" uv
        fi
    ) || {
        echo "error: python3 could not install uv. Install uv or Python $version, or run: make PYTHON=PATH" >&2
        exit 1
    }
fi
"$uv" venv --seed --allow-existing --python "$version" .venv
