name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: checks
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: read
      id-token: write # for PyPI's trusted publishing
    steps:
      - uses: actions/checkout@v5
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: scripts/build-release
      - run: python3 -m venv "$RUNNER_TEMP/env" && "$RUNNER_TEMP/env/bin/pip" install dist/*x86_64.whl numpy
      - run: '"$RUNNER_TEMP/env/bin/python" -I .ci/installed.py'
      # This fails unless the tag names the version that was built.
      - run: rm "dist/kvpack-${GITHUB_REF_NAME#v}.crate"
      - run: cargo publish --package kvpack --locked
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
      - uses: pypa/gh-action-pypi-publish@release/v1
