# These functions install packages and build. The project's scripts source them after they set $root. All output
# goes to standard error, and any failure exits with 2, since 1 means that a subject is at fault.
# shellcheck shell=bash disable=SC2154

# All checkouts share this folder, and it is always safe to delete.
cache=${XDG_CACHE_HOME:-~/.cache}/attnfuzz
# The Toolkit's installer does not put nvcc on the PATH.
command -v nvcc >/dev/null || PATH=$PATH:/usr/local/cuda/bin

give_up() {
  echo "attnfuzz: $*" >&2
  exit 2
}

is_installed() {
  local name
  for name in ${1//|/ }; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null) == installed* ]] && return
  done
  return 1
}

first_available() {
  local name
  for name in ${1//|/ }; do
    [[ -n $(apt-cache madison "$name" 2>/dev/null) ]] && echo "$name" && return
  done
  give_up "apt knows no package named ${1//|/ or }"
}

# On systems without apt this does nothing, and CMake names what is missing.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local wanted missing=() names=() as_root=()
  for wanted; do is_installed "$wanted" || missing+=("$wanted"); done
  ((${#missing[@]})) || return 0

  echo "attnfuzz: installing with apt-get: ${missing[*]##*|}" >&2
  if ((EUID != 0)); then
    command -v sudo >/dev/null || give_up "that needs root; install those packages, then run this again"
    as_root=(sudo)
  fi
  [[ -n ${lists_are_fresh:-} ]] || "${as_root[@]}" apt-get update -qq >&2 ||
    echo "attnfuzz: apt-get could not update its package lists, so it will use the old ones" >&2
  lists_are_fresh=yes
  for wanted in "${missing[@]}"; do names+=("$(first_available "$wanted")") || exit 2; done
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-remove --no-install-recommends \
    "${names[@]}" >&2 </dev/null || give_up "apt-get could not install ${names[*]}"
}

# Prints the packages that a build without tests links or includes, one a line. Of names joined by |, any will
# do, and the first that apt knows is installed.
library_packages() {
  # Only one version of Boost's headers can be installed, so use the version that is already there.
  local boost="libboost-context1.81-dev|libboost-context-dev" version
  version=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' 'libboost1.*-dev' 2>/dev/null |
    sed -n 's/^installed libboost\(1[.][0-9]*\)-dev$/\1/p' || true)
  [[ -z $version ]] || boost=libboost-context$version-dev
  printf '%s\n' "$boost" libcli11-dev libfmt-dev nlohmann-json3-dev librapidcheck-dev libtomlplusplus-dev \
    libzip-dev zlib1g-dev
}

# install_build_tools [PACKAGE...] installs the further packages in the same call of apt-get.
# shellcheck disable=SC2120
install_build_tools() {
  local libraries
  mapfile -t libraries < <(library_packages)
  # bsdutils has script, with which a test gives the program a terminal.
  install_packages g++ cmake ninja-build "${libraries[@]}" libgtest-dev libgmock-dev bsdutils patch "$@"
}

# Sanitizers and libFuzzer need clang. Older versions cannot read libstdc++ 12's ranges or CUDA 13's headers.
# shellcheck disable=SC2120
install_clang() { install_packages clang-19 libclang-rt-19-dev llvm-19 lld-19 "$@"; }

# After this, builds reuse the objects of other build folders and other checkouts.
use_compiler_cache() {
  install_packages ccache
  command -v ccache >/dev/null || return 0
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  # ccache does not know that this option names a file. It must hash the file's contents, and not its path.
  export CCACHE_IGNOREOPTIONS='-fsanitize-coverage-ignorelist=*' CCACHE_EXTRAFILES=$root/fuzz/not_under_test.txt
}

has_gpu() { [[ -e /dev/nvidiactl ]] || nvidia-smi -L &>/dev/null; }

# Prints the architectures of this machine's GPUs, as in 80;90. It fails if the kernels or nvcc lack one of them.
gpu_architectures() {
  local found known one
  found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -nu) || return
  known=$(nvcc --list-gpu-code) || return
  for one in ${found:-none}; do grep -qx "sm_$one" <<<"$known" && ((one >= 80)) || return; done
  echo "${found//$'\n'/;}"
} 2>/dev/null

# Prints the options that make build/default compile only the CUDA code that this machine can run, or else that
# which CUDAARCHS asks for. Once a folder has CUDA it keeps it, since switching would rebuild much of the program.
cuda_options() {
  local architectures hopper=ON
  if [[ -n ${CUDAARCHS:-} ]]; then
    architectures=$CUDAARCHS
  elif ! has_gpu; then
    [[ ! -f $root/build/default/build.ninja ]] || return 0
    echo "attnfuzz: there is no GPU, so this build leaves out CUDA; CUDAARCHS='80;90' would build it for those" >&2
    echo -DATTNFUZZ_CUDA=OFF
    return
  elif architectures=$(gpu_architectures); then
    [[ ";$architectures;" == *";90;"* ]] || hopper=OFF
  fi
  printf '%s\n' -DATTNFUZZ_CUDA=ON "-DATTNFUZZ_HOPPER=$hopper" ${architectures:+"-DCMAKE_CUDA_ARCHITECTURES=$architectures"}
}

# build PRESET TARGET [-DNAME=VALUE...] configures when needed, and is silent when there is nothing to do. If
# another process is building in the same folder, it waits for that first.
build() (
  preset=$1 target=$2 options=("${@:3}")
  folder=$root/build/$preset
  { mkdir -p "$folder" && exec 9>"$folder/.lock"; } || give_up "cannot write in $folder"
  flock 9
  [[ $preset != default ]] || mapfile -t -O "${#options[@]}" options < <(cuda_options)

  if [[ ! -f $folder/build.ninja ]]; then
    cmake -S "$root" --preset "$preset" "${options[@]}" >&2 || give_up "configuring failed"
  fi
  for option in "${options[@]#-D}"; do
    grep -qsx "${option%%=*}:[A-Z]*=${option#*=}" "$folder/CMakeCache.txt" ||
      cmake -S "$root" -B "$folder" "${options[@]}" >&2 || give_up "configuring failed"
  done
  # A dry run would stop at the rule that renews build.ninja. That rule does not apply to the file's absolute path.
  { ninja -C "$folder" build.ninja &>/dev/null &&
    [[ $(ninja -C "$folder" -f "$folder/build.ninja" -n "$target" 2>&1) == *"no work to do"* ]]; } ||
    ninja -C "$folder" -j "$(nproc)" "$target" >&2 || give_up "building failed"
)

# cached NAME KEY FUNCTION WORD... prints a folder in the cache. The first time, FUNCTION FOLDER WORD... makes it.
# Another key, other words or a change to the function gives another folder.
cached() (
  folder=$cache/$1-$({ declare -f "$3" && echo "${@:2}"; } | sha256sum | cut -c 1-16)
  { mkdir -p "$cache" && exec 9>"$folder.lock"; } || give_up "cannot write in $cache"
  flock 9
  if [[ ! -f $folder/ready ]]; then
    echo "attnfuzz: installing into $folder: ${*:4}" >&2
    { rm -rf "$folder" && "$3" "$folder" "${@:4}" && touch "$folder/ready"; } >&2 || give_up "could not install ${*:4}"
  fi
  echo "$folder"
)

from_conda_forge() { flock "$cache/conda.lock" micromamba create -q -y -p "$1" -c conda-forge "${@:2}"; }
