#!/usr/bin/env bash
# Runs every linter, and fails if any complains. `make lint` calls this with the host compiler's flags.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
status=0

# lint TOOL [ARGUMENT...] < NUL-separated files
lint() {
    echo "== $1"
    xargs -0 -r "${batches[@]}" "$@" || status=1
}
files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

batches=()
lint clang-format-22 --dry-run --Werror < <(files '*.h' '*.cpp' '*.cu' '*.cuh')
lint shellcheck --external-sources < <(files '*.sh' '*.sbatch' .ci/run)
lint ruff check --quiet < <(files '*.py')
lint ruff format --check --quiet < <(files '*.py')
lint mypy < <(files '*.py' ':!dev/tests')

# clang cannot parse this CUDA Toolkit, so nvcc's warnings stand in for it in kernels/cuda. It reads GCC's
# C++ library, and its omp.h less one attribute that it does not know.
arguments=(-x c++ "$@" --gcc-install-dir="$(dirname "$(g++ -print-libgcc-file-name)")"
    -fno-openmp -Wno-unknown-pragmas -idirafter "$(g++ -print-file-name=include)" '-D__malloc__(...)=')
batches=(-P "$(nproc)" -I{})
lint clang-tidy-22 --quiet {} -- "${arguments[@]}" < <(files '*.cpp' '*.cu' ':!kernels/cuda') \
    2> >(grep -v ' warnings generated\.$' >&2)
exit $status
