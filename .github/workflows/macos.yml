name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    # A hosted runner's GPU is virtual and may lack matrix operations, so its times say nothing of
    # a Mac's. For a real one, set the variable MACOS_RUNNER to a self-hosted runner's label.
    runs-on: ${{ vars.MACOS_RUNNER || 'macos-15' }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash # With pipefail, so that tee hides no failure.
    steps:
      - uses: actions/checkout@v4

      - name: Build
        id: build
        run: |
          make
          mkdir reports
          build/packmul devices --verbose 2>&1 | tee reports/devices.txt

      - name: Check the CPU
        run: build/packmul check --device cpu --quick 2>&1 | tee reports/check-cpu.txt

      - name: Check Metal under Apple's validation
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        env:
          MTL_DEBUG_LAYER: 1
        run: build/packmul check --device metal --quick 2>&1 | tee reports/check-validated.txt

      - name: Check Metal
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: build/packmul check --device metal 2>&1 | tee reports/check-metal.txt

      - name: Bench
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: build/packmul bench --device metal 2>&1 | tee reports/bench.txt

      - name: Test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: make test

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        with:
          name: reports
          path: reports
