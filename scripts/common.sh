# shellcheck shell=bash
# Sourced by the other scripts.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

library_packages=(build-essential cmake ninja-build pkg-config libabsl-dev libhwy-dev
  libhwloc-dev librandom123-dev libcli11-dev nlohmann-json3-dev zlib1g-dev
  libcurl4-openssl-dev libisal-dev libpugixml-dev)
build_packages=("${library_packages[@]}" libgtest-dev libgmock-dev dataset-fashion-mnist
  openssl spin libopenmpi-dev openmpi-bin iproute2)
# shellcheck disable=SC2034 # For the callers, as is the next.
lint_packages=(clang-22 clang-format-22 clang-tidy-22 libdnnl-dev shellcheck)
# shellcheck disable=SC2034
fuzz_packages=(clang libclang-rt-dev pkg-config libabsl-dev nlohmann-json3-dev zlib1g-dev
  libisal-dev)

# Installs those of the named Debian packages that are missing.
install_packages() {
  local package missing=() sudo=()
  if ! command -v apt-get >/dev/null; then
    echo "No apt-get here; assuming that these are installed: $*" >&2
    return
  fi
  for package in "$@"; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null |
      grep -x installed >/dev/null || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || sudo=(sudo)
  # One broken source fails the update; the install says whether that mattered.
  "${sudo[@]}" apt-get update -qq >&2 || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
    --no-install-recommends "${missing[@]}" >&2
}

install_build_packages() { install_packages "${build_packages[@]}"; }

# Puts nvcc on PATH. If the machine has none, installs a toolkit in build/cuda.
install_cuda() {
  command -v nvcc >/dev/null && return
  local folder=$root/build/cuda requirements=$root/scripts/cuda-requirements.txt
  local toolkit=$folder/wheels/nvidia/cu13
  if [[ -x /usr/local/cuda/bin/nvcc ]]; then
    toolkit=/usr/local/cuda
  elif ! cmp -s "$requirements" "$folder/installed.txt"; then
    echo "Installing the CUDA toolkit in $folder" >&2
    install_packages python3-venv
    rm -rf "$folder"
    python3 -m venv "$folder/venv"
    "$folder/venv/bin/pip" install --quiet --no-deps --target "$folder/wheels" \
      -r "$requirements" >&2
    # Give the wheels the layout that nvcc and CMake expect.
    ln -s lib "$toolkit/lib64"
    ln -s libcudart.so.13 "$toolkit/lib/libcudart.so"
    ln -sr "$folder"/wheels/nvidia/nccl/include/* "$toolkit/include"
    ln -sr "$folder"/wheels/nvidia/nccl/lib/lib* "$toolkit/lib"
    cp "$requirements" "$folder/installed.txt"
  fi
  export PATH=$toolkit/bin:$PATH
}

# Prints the path of the CUDA runtime's licence, or nothing.
find_cuda_licence() {
  local bin
  # nvcc knows its folder. What PATH has may be a script that calls it.
  bin=$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ _HERE_=//p')
  find "$(dirname "${bin:?nvcc does not name its folder}")/" "$root/build/cuda" -maxdepth 4 \
    \( -name EULA.txt -o -path '*cuda_runtime*/License.txt' \) -print -quit 2>/dev/null || true
}

# Usage: install_venv FOLDER REQUIREMENTS
# Makes a Python environment, unless it already has those requirements.
install_venv() {
  cmp -s "$2" "$1/installed.txt" && return
  echo "Installing Python packages in $1" >&2
  install_packages python3-venv
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile -r "$2" >&2 || return
  cp "$2" "$1/installed.txt"
}

# Installs what builds and tests the Python package, and sets `python` to that
# interpreter and `python_options` to the arguments for CMake.
install_python() {
  install_packages python3-dev
  install_venv "$root/build/venv" "$root/scripts/python-requirements.txt"
  python=$root/build/venv/bin/python
  # shellcheck disable=SC2034 # For the caller.
  python_options=(-DPARDEV_PYTHON=ON -DPython_EXECUTABLE="$python")
}

install_torch() {
  install_venv "$root/build/torch-venv" "$root/scripts/torch-requirements.txt"
}

# Installs the object stores that tests start, in build/servers. Those for S3 come
# from conda-forge; without micromamba, their tests are skipped.
install_servers() {
  local folder=$root/build/servers
  if [[ -x $folder/bin/minio && -x $folder/bin/weed ]]; then
    :
  elif command -v micromamba >/dev/null; then
    echo "Installing MinIO and SeaweedFS in $folder" >&2
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder" --override-channels \
      --channel conda-forge minio-server 'seaweedfs>=4.18' >&2 || return
  else
    echo "Install micromamba to test S3. Those tests will be skipped." >&2
  fi
  install_venv "$folder/venv" "$root/scripts/server-requirements.txt"
}

# Usage: check_skips [--sanitized] REPORT...
# Only where all that the tests need is meant to be installed, as in CI.
check_skips() {
  [[ -z ${PARDEV_CHECK_SKIPS-} ]] || "$root/scripts/check_skips" "$@"
}

# Tests import their frameworks many times, which without bytecode takes twice as long.
cache_bytecode() {
  unset PYTHONDONTWRITEBYTECODE
  export PYTHONPYCACHEPREFIX=$root/build/pycache
}

use_ccache() {
  if command -v ccache >/dev/null; then
    export CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER-ccache}
    export CMAKE_CUDA_COMPILER_LAUNCHER=${CMAKE_CUDA_COMPILER_LAUNCHER-ccache}
    # Paths become relative, so that a copy of the checkout finds its results.
    export CCACHE_BASEDIR=${CCACHE_BASEDIR-/}
  fi
}

# Usage: configure PRESET [CMAKE_ARGUMENT...]
configure() {
  use_ccache
  cmake -S "$root" --log-level=WARNING --preset "$@"
}
