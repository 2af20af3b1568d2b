name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      # One thread for each worker, or they spin against each other.
      OMP_NUM_THREADS: "1"
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - if: runner.os == 'Linux'
        run: |
          ruff check .
          ruff format --check .
          mypy src
      # Triton has builds for Linux alone.
      - run: >-
          pytest --numprocesses=auto --dist=loadfile
          ${{ runner.os != 'Linux' && '--ignore=tests/cuda -k "not triton"' || '' }}
