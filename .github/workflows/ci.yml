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
        pass: [lint, packages, default, system, exhaustive, portable, coopmat]
        include:
          - { torch: "2.13.0", pass: windows }
          - { torch: "2.14.1", pass: libraries }
    env:
      TORCH_VERSION: ${{ matrix.torch }}
      TEST_WHOLE_SWEEPS: "1" # each pass has a machine of its own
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

  # These checks unpack Debian's packages, so they need Debian.
  platforms:
    name: ${{ matrix.check }}
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        check: [amd, swiftshader, metal]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python -m pip install uv
      - run: scripts/check_${{ matrix.check }}

  # This job has not been run yet, so its failure does not fail the workflow. The `windows` pass above is Wine.
  windows:
    name: Windows with lavapipe (not yet run)
    runs-on: windows-2025
    timeout-minutes: 60
    continue-on-error: true
    env:
      VKOPS_DEVICE: llvmpipe
      GALLIVM_PERF: nopt
      LP_NATIVE_VECTOR_WIDTH: "128"
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: msys2/setup-msys2@v2
        id: msys2
        with:
          msystem: UCRT64
          install: mingw-w64-ucrt-x86_64-mesa mingw-w64-ucrt-x86_64-vulkan-loader
      # The runner is an administrator, for whom the loader ignores VK_DRIVER_FILES.
      - name: Register lavapipe
        env:
          PREFIX: ${{ steps.msys2.outputs.msys2-location }}\ucrt64
        run: |
          $manifest = Get-ChildItem $env:PREFIX -Recurse -Filter lvp_icd*.json | Select-Object -First 1
          reg add HKLM\SOFTWARE\Khronos\Vulkan\Drivers /v $manifest.FullName /t REG_DWORD /d 0 /f
          Add-Content $env:GITHUB_PATH "$env:PREFIX\bin"
      - uses: actions/setup-python@v6 # after MSYS2, so that this Python comes first on PATH
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0 ".[test]"
      - run: python scripts/platforms/smoke.py
      # The tests left out hide the driver with VK_DRIVER_FILES.
      - run: >-
          python -m pytest -n auto -m "not large and not exhaustive" -k "not no_driver"
          --deselect "tests/device/test_settings.py::test_no_device[no driver]"
          tests/runtime tests/device tests/test_cli.py

  # This job has not been run yet, so its failure does not fail the workflow. The runner's GPU is a virtual one.
  macos:
    name: macOS with MoltenVK (not yet run)
    runs-on: macos-15
    timeout-minutes: 60
    continue-on-error: true
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: brew install vulkan-loader molten-vk
      - run: python -m pip install torch==2.13.0 ".[test]"
      # macOS removes DYLD_ variables when it starts the system's shell, so this one cannot go in `env`.
      - name: Check the installed package, and run the tests
        run: |
          DYLD_FALLBACK_LIBRARY_PATH=$(brew --prefix)/lib
          export DYLD_FALLBACK_LIBRARY_PATH
          python scripts/platforms/smoke.py
          python -m pytest -n auto -m "not large and not exhaustive" tests/runtime tests/device tests/test_cli.py
