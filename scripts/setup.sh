#!/usr/bin/env bash
# Installs what is missing on Debian 12 or Ubuntu 24.04, and says so. The Makefile calls this.
# Usage: scripts/setup.sh [build|test|lint|nvcc FOLDER]
set -euo pipefail
cd "$(dirname "$0")/.."
purpose=${1:-build}

packages=(libopenblas-openmp-dev libcxxopts-dev nlohmann-json3-dev libutf8proc-dev libzstd-dev zlib1g-dev)
case $purpose in
build) ;;
test) packages+=(python3-venv libgtest-dev libgmock-dev openmpi-bin zstd) ;;
lint) packages+=(python3-venv libgtest-dev libgmock-dev clang-format-22 clang-tidy-22 shellcheck git) ;;
nvcc) packages=(python3-pip) ;;
*) echo "usage: $0 [build|test|lint|nvcc FOLDER]" >&2 && exit 2 ;;
esac

# NCCL is no part of the CUDA Toolkit, but comes from the same package repository.
if [[ ${CUDA:-0} == 1 && ! -e ${CUDA_HOME:-}/include/nccl.h ]]; then packages+=(libnccl-dev); fi

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "There is no apt-get here, so these must be installed already: ${packages[*]}" >&2
        return
    fi
    local missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
    for package in "${packages[@]}"; do
        dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    echo "Installing with apt-get: ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# The environment keeps a copy of the list that it was last installed from.
install_python_packages() {
    local venv=${XDG_CACHE_HOME:-$HOME/.cache}/train_gpt/venv
    [[ -x $venv/bin/python ]] && cmp -s dev/requirements.txt "$venv/requirements.txt" && return
    echo "Installing dev/requirements.txt (about 6 GB, mostly PyTorch) in $venv" >&2
    [[ -x $venv/bin/python && -x $venv/bin/pip ]] || python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --requirement dev/requirements.txt
    cp dev/requirements.txt "$venv/requirements.txt"
}

# NVIDIA's own wheels. The folder appears only once it is whole.
install_nvcc() {
    echo "The Toolkit's nvcc is older than 13.5. Installing NVIDIA's nvcc 13.5 from PyPI in $1" >&2
    rm -rf "$1" "$1.partial"
    python3 -m pip install --quiet --root-user-action=ignore --no-deps --target "$1.partial" \
        nvidia-cuda-nvcc==13.5.79.post1 nvidia-nvvm==13.5.79 nvidia-cuda-crt==13.5.79 \
        nvidia-cuda-runtime==13.5.76 nvidia-cuda-cccl==13.3.5.0.6
    mv "$1.partial" "$1"
}

install_packages
case $purpose in
test | lint) install_python_packages ;;
nvcc) install_nvcc "${2:?name the folder}" ;;
esac
