name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the released commits are tested too
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install stable nightly --profile default
      # As root, since it installs Debian packages and starts servers in namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
