name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.pass }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0", "2.14.1"]
        pass: [lint, packages, default, exhaustive, portable, coopmat]
    env:
      TORCH_VERSION: ${{ matrix.torch }}
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: .mesa_cache
          key: mesa-${{ matrix.pass }}-${{ hashFiles('torch_vkops/shaders/spv/*') }}
          restore-keys: mesa-${{ matrix.pass }}-
      - run: python -m pip install uv
      - run: .ci/run ${{ matrix.pass }}
