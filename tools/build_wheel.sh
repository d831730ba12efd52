#!/usr/bin/env bash
# build_wheel.sh PYTHON FOLDER: builds the checkout's wheel, which auditwheel then checks and tags as manylinux.
set -euo pipefail
python=$(command -v "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m pip wheel --no-deps -w "$work" "$(dirname "$0")/.."
PATH=$(dirname "$python"):$PATH "$python" -m auditwheel repair -w "$2" "$work"/ferrule-*.whl
