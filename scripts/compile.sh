#!/usr/bin/env bash
# Builds targets of a CMake preset in build/PRESET, waiting for any other build there to end.
# Usage: [PYTHON=interpreter] [JOBS=n] compile.sh PRESET TARGET...
set -euo pipefail
preset=$1
shift
cd -P "$(dirname "$0")/.."

# With paths taken relative to the checkout, all checkouts share their compiled files.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

mkdir -p "build/$preset"
exec 9> "build/$preset/lock"
flock 9
if [[ ! build/$preset/build.ninja -nt CMakePresets.json ]]; then
  cmake --preset "$preset" --log-level=WARNING --no-warn-unused-cli ${PYTHON:+"-DPython_EXECUTABLE=$PYTHON"} > /dev/null
fi
cmake --build "build/$preset" --parallel "${JOBS:-$(nproc)}" --target "$@" -- -k 0
