name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    # Debian, because Ubuntu's Chromium is a snap. Workers send their batches through /dev/shm.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
      - run: make mutate
