# Sourced by the scripts in ci/ and by .ci/run.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installs those of the named Debian packages that are missing. Elsewhere it only names them.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is no Debian system, so nothing is installed. Needed: your system's equivalents of $*" >&2
    return
  fi
  local missing=() package as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Missing packages. As root, run: apt-get install ${missing[*]}" >&2
      exit 2
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  # Two steps of .ci/run may install at the same time.
  as_root+=(flock /var/lib/apt)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# build_preset PRESET FOLDER TARGET...: installs the libraries, configures if need be, and builds.
build_preset() {
  install_packages g++ cmake ninja-build libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev libdlpack-dev \
    rapidjson-dev libxxhash-dev libpcre2-dev librapidcheck-dev libgtest-dev libgmock-dev libbenchmark-dev libmpfr-dev \
    libjs-chart.js
  [[ -f $2/build.ninja ]] || cmake --preset "$1" --log-level=NOTICE
  cmake --build "$2" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:3}"
}

build_sanitized() {
  install_packages clang-22 libclang-rt-22-dev libomp-22-dev llvm-22
  build_preset sanitize build/sanitize "$@"
}
