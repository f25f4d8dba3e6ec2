# Installing packages and building, for the project's scripts to source after they set $root. All output goes to
# standard error, and any failure exits with 2, since 1 means that a subject is at fault.
# shellcheck shell=bash disable=SC2154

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

# Elsewhere than on Debian and Ubuntu it does nothing, and CMake names what is missing.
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
  "${as_root[@]}" apt-get update -qq >&2 || echo "attnfuzz: going on with the package lists there are" >&2
  for wanted in "${missing[@]}"; do names+=("$(first_available "$wanted")") || exit 2; done
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-remove --no-install-recommends \
    "${names[@]}" >&2 </dev/null || give_up "apt-get could not install ${names[*]}"
}

# Prints the packages that a build without tests links or includes, one a line. Of names joined by |, any will
# do, and the first that apt knows is installed.
library_packages() {
  # Boost's headers come in one version at a time, so one that is there decides.
  local boost="libboost-context1.81-dev|libboost-context-dev" version
  version=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' 'libboost1.*-dev' 2>/dev/null |
    sed -n 's/^installed libboost\(1[.][0-9]*\)-dev$/\1/p' || true)
  [[ -z $version ]] || boost=libboost-context$version-dev
  printf '%s\n' "$boost" libcli11-dev libfmt-dev nlohmann-json3-dev librapidcheck-dev libtomlplusplus-dev \
    zlib1g-dev
}

install_build_tools() {
  local libraries
  mapfile -t libraries < <(library_packages)
  # bsdutils has script, with which a test gives the program a terminal.
  install_packages g++ cmake ninja-build "${libraries[@]}" libgtest-dev libgmock-dev bsdutils patch
}

# Sanitizers, libFuzzer and the linters. Older versions cannot read libstdc++ 12's ranges or CUDA 13's headers.
install_clang() { install_packages clang-19 libclang-rt-19-dev llvm-19; }

# build PRESET TARGET [-DNAME=VALUE...] configures when needed, and is silent when there is nothing to do.
build() (
  preset=$1 target=$2
  folder=$root/build/$preset
  { mkdir -p "$folder" && exec 9>"$folder/.lock"; } || give_up "cannot write in $folder"
  flock 9
  # The Toolkit's installer does not put nvcc on the PATH.
  command -v nvcc >/dev/null || PATH=$PATH:/usr/local/cuda/bin

  configured=$([[ -f $folder/build.ninja ]] && echo yes || echo no)
  for setting in "${@:3}"; do
    setting=${setting#-D}
    grep -qsx "${setting%%=*}:[A-Z]*=${setting#*=}" "$folder/CMakeCache.txt" || configured=no
  done
  if [[ $configured == no ]]; then
    cmake -S "$root" --preset "$preset" "${@:3}" >&2 || give_up "configuring failed"
  fi
  [[ $(ninja -C "$folder" -n "$target" 2>&1) == *"no work to do"* ]] ||
    ninja -C "$folder" -j "$(nproc)" "$target" >&2 || give_up "building failed"
)
