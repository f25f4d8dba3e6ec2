# These functions set up Python for subjects, tools and tests. Scripts source them after setup.sh.
# shellcheck shell=bash disable=SC2154

# Succeeds if the words, or the gate file that they imply, name a Python function or a ready subject.
names_python_subject() {
  local pattern='(^|=)([^/]*[[:alnum:]_]:[[:alpha:]_][[:alnum:]_.]*|.*[.](py|pkl)(:.*)?|(torch|jax|onnxruntime|sglang|vllm|flashinfer|fla)-[a-z0-9-]+)$'
  local words=("$@") file=attnfuzz.toml previous=
  for word; do
    [[ $previous == --file ]] && file=$word
    [[ $word == --file=* ]] && file=${word#*=}
    previous=$word
  done
  if [[ ${1:-} == gate && -f $file ]]; then
    mapfile -t -O "${#words[@]}" words < <(grep -aoE "name *= *[\"'][^\"']+" "$file" | sed "s/.*[\"']//")
  fi
  printf '%s\n' "${words[@]}" | grep -v '[.]so:' | grep -qE "$pattern"
}

# Prints the interpreter that workers will run in.
chosen_python() {
  local python=${ATTNFUZZ_PYTHON:-python3} previous=
  for word; do
    [[ $previous == --python ]] && python=$word
    [[ $word == --python=* ]] && python=${word#*=}
    previous=$word
  done
  echo "$python"
}

# Builds the extension for an interpreter. What the package needs and that interpreter lacks goes into the build
# folder, so the user's environment stays as it is.
build_python_package() {
  local python extras headers missing
  command -v "$1" >/dev/null || [[ $1 != python3 ]] || install_packages python3
  python=$("$1" -c 'import sys; print(sys.executable)') || give_up "cannot run the interpreter $1"
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $headers/Python.h ]] || install_packages "${headers##*/}-dev"
  extras=$root/build/python-extras/${headers##*/}
  missing=$(PYTHONPATH=$extras${PYTHONPATH:+:$PYTHONPATH} "$python" -c '
from importlib.util import find_spec
print(*(name for name in ("cloudpickle", "numpy", "typing_extensions") if not find_spec(name)))')
  [[ -d $extras/nanobind ]] || missing+=" nanobind>=2.10,<3"
  if [[ -n $missing ]]; then
    echo "attnfuzz: installing into $extras: $missing" >&2
    local install=("$python" -m pip install -q --disable-pip-version-check)
    # An environment that uv made has no pip, and the system's pip may be too old for its interpreter.
    if ! "$python" -m pip --version &>/dev/null; then
      install_packages python3-venv
      install=(run_uv pip install --python "$python")
    fi
    # shellcheck disable=SC2086
    "${install[@]}" --no-deps --target "$extras" $missing >&2 || give_up "could not install $missing"
  fi
  # CMake keeps what it found out about another interpreter, unless it is told to forget it and not to look again.
  if grep -s '^Python_EXECUTABLE:' "$root/build/default/CMakeCache.txt" | grep -qvx "Python_EXECUTABLE:[A-Z]*=$python"; then
    cmake -S "$root" -B "$root/build/default" -U '*Python*' -U 'NB_*' -DATTNFUZZ_PYTHON=OFF >/dev/null
  fi
  build default attnfuzz_python -DATTNFUZZ_PYTHON=ON "-DPython_EXECUTABLE=$python" "-Dnanobind_DIR=$extras/nanobind/cmake"
  export ATTNFUZZ_PYTHON_EXTRAS=$extras
}

# Prints what tells one interpreter from another: its real path and its version.
identity_of() { "$1" -c 'import os, sys; print(os.path.realpath(sys.executable), sys.version)'; }

with_pip() { python3 -m venv "$1" && "$1/bin/pip" install -q "${@:2}"; }

# Runs uv, which installs far faster than pip, with the package index that pip is set up to use.
run_uv() {
  local tools index
  tools=$(cached uv "$(identity_of python3)" with_pip uv) || exit 2
  index=$("$tools/bin/pip" config get global.index-url 2>/dev/null || echo "${PIP_INDEX_URL:-}")
  env UV_NATIVE_TLS=1 ${index:+"UV_DEFAULT_INDEX=$index"} "$tools/bin/uv" -q "$@"
}

with_uv() { "$2" -m venv --without-pip "$1" && run_uv pip install --python "$1/bin/python" "${@:3}"; }

# python_environment NAME INTERPRETER REQUIREMENT... prints the folder of a virtual environment in the cache.
python_environment() { cached "$1" "$(identity_of "$2")" with_uv "${@:2}"; }

# Prints what pyproject.toml needs for building a wheel, one requirement a line.
build_requirements() { grep '^requires = ' "$root/pyproject.toml" | grep -o '"[^"]*"' | tr -d '"'; }

can_run_jax() { "$1" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 12) else 1)'; }

# Prints the interpreter for tests/python. JAX needs Python 3.12, so conda-forge's replaces an older one if it can.
test_interpreter() {
  local folder
  if can_run_jax python3 || ! command -v micromamba >/dev/null; then
    echo python3
  else
    folder=$(cached python "" from_conda_forge python=3.12) && echo "$folder/bin/python"
  fi
}

# Prints the folder of an environment with all that tests/python needs. The first time, this downloads 3 GB.
test_environment() {
  local python requirements
  python=$(test_interpreter) || exit 2
  mapfile -t requirements < <(grep '^[^#]' "$root/tests/python/requirements.txt")
  python_environment tests "$python" "${requirements[@]}"
}

# run_with_mutate WORD... replaces the shell with a Python that can import attnfuzz_mutate.
run_with_mutate() {
  local tools
  install_packages python3-venv
  tools=$(python_environment mutate python3 tree-sitter tree-sitter-cuda) || exit 2
  PYTHONPATH=$root/python exec "$tools/bin/python" "$@"
}
