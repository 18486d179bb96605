# Sourced by the scripts that set themselves up.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# With an NVIDIA driver, JAX gets its CUDA libraries too.
cuda=$(command -v nvidia-smi >/dev/null && echo ,cuda || true)
# Compiling every file is most of an install, so Python compiles and keeps only those it imports.
unset PYTHONDONTWRITEBYTECODE

# prepare FOLDER PIP_ARGUMENT...
# Makes a virtual environment with $PYTHON. Needs no network while pyproject.toml stays the same.
prepare() {
  local folder=$1 python=${PYTHON:-python3}
  shift
  local wanted
  wanted=$(echo "$@" | cat - "$root/pyproject.toml" | cksum)
  [ "$(cat "$folder/prepared" 2>/dev/null)" = "$wanted" ] && return
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "pallas-ops needs Python 3.11 or later. Set PYTHON to one." >&2
    return 1
  fi
  echo "Installing into $folder" >&2
  "$python" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
  echo "$wanted" >"$folder/prepared"
}
