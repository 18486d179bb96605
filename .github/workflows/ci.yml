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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones the checkout for one of the clean installs.
      - uses: actions/setup-python@v5
        with:
          # The last becomes `python3`. JAX 0.11 and later need the first.
          python-version: |
            3.12
            3.11
      - name: Make room for PyTorch and three copies of the CUDA compiler
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
