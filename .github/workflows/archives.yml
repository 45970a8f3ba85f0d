# Installs llmrun from llama.cpp's real archives on each system, and uses it.
name: Archives

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  install-and-use:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, suffix: "", bin: .venv/bin }
          - { os: ubuntu-24.04-arm, suffix: "", bin: .venv/bin }
          - { os: macos-15, suffix: "", bin: .venv/bin }
          - { os: windows-2025, suffix: .cmd, bin: .venv/Scripts }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    env:
      RUN: scripts/run${{ matrix.suffix }}
      TEST: scripts/test${{ matrix.suffix }}
      BIN: ${{ matrix.bin }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        run: |
          "$RUN" devices --local | tee devices.txt
          # These machines have compilers, so a bad archive would otherwise go unnoticed.
          grep -q "the archive .* from https://github.com/ggml-org" devices.txt
          "$RUN" doctor

      - name: Chat
        run: |
          "$RUN" chat smollm2:135m -p "What is the capital of France?" -n 16 --temp 0 | tee chat.txt
          grep -q Paris chat.txt

      - name: Split over a worker
        run: |
          "$BIN/llmrun" worker --plain --listen 127.0.0.1:50052 --device CPU --threads 1 2> worker.txt &
          worker=$!
          trap 'kill "$worker"; cat worker.txt' EXIT
          for _ in $(seq 60); do
            grep -q Listening worker.txt && break
            sleep 1
          done
          "$BIN/llmrun" chat smollm2:135m -p "What is the capital of France?" -n 16 --temp 0 \
            --rpc 127.0.0.1:50052 --layers CPU=15,127.0.0.1:50052=15 | tee split.txt
          grep -q Paris split.txt

      # The test tools are added to .venv, which keeps the archive's libraries.
      - name: Quick tests
        run: |
          "$TEST" --quick
