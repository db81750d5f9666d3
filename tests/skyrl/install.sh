#!/usr/bin/env bash
# Install SkyRL's Tinker server into the folder $1. It needs Python 3.12, and a plain install would pull CUDA builds.
set -euo pipefail
command -v micromamba >/dev/null || { echo "make skyrl needs micromamba on PATH." >&2; exit 1; }
mkdir -p "$1" && cd "$1"
micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge python=3.12 'pytorch=*=cpu_generic*'
conda/bin/python -m venv --clear --system-site-packages env
env/bin/python -m pip install --quiet uv
echo 'skyrl[tinker,jax]==0.5.0' | env/bin/uv pip compile --quiet --python env/bin/python --no-annotate --no-header - \
  --output-file all.txt
# flax 0.12.12 breaks on later releases of jax.
{ grep -viE '^(torch|nvidia|triton|cuda|jax|flax)' all.txt; printf '%s\n' jax==0.11.2 jaxlib==0.11.2 flax==0.12.12; } >wanted.txt
env/bin/uv pip install --quiet --python env/bin/python --no-deps --requirements wanted.txt
