# shellcheck shell=bash
# Sourced from the repository's root: lets every build tree and checkout share compiled objects.
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER-ccache}
  export CMAKE_CUDA_COMPILER_LAUNCHER=${CMAKE_CUDA_COMPILER_LAUNCHER-ccache}
  export CCACHE_NOHASHDIR=1
  [ -n "$(ccache --get-config base_dir)" ] || export CCACHE_BASEDIR=$PWD
fi
