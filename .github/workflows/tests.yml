name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # New releases of Keras and the engines arrive without a commit.

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        env: [jax, tensorflow, torch, mlx, cross, cross-mlx, extras, recipes, lint, docs,
          oldest-jax, oldest-tensorflow, oldest-torch, newest-jax, newest-tensorflow, newest-torch]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ startsWith(matrix.env, 'newest') && '3.13' || '3.11' }}
      - run: pip install tox && tox run -e ${{ matrix.env }}

  macos:
    name: ${{ matrix.env }} on macOS
    runs-on: macos-15 # Apple silicon.
    timeout-minutes: 60
    env:
      KERAS_TORCH_DEVICE: cpu # Keras would pick Apple's GPU, which has no float64.
    strategy:
      fail-fast: false
      matrix:
        env: [jax, tensorflow, torch, mlx]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox && tox run -e ${{ matrix.env }}
