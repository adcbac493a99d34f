name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: debian:12 # has the versions of clang-format and clang-tidy that the tree follows
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2 # for the GPU kit's Python
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/rowstow/clang-tidy
          key: ci-${{ github.sha }}
          restore-keys: ci-
      - run: bash .ci/run
