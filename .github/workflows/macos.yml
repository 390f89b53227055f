# Runs the tests on Apple's own runtime, which no other machine can.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  coreml:
    # State and multifunction packages need macOS 15, and state needs Apple silicon.
    runs-on: macos-15
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make .venv/installed
      # In worker processes, so that a crash inside Core ML fails one test and not the run.
      - run: .venv/bin/pytest --backend coreml -n 2 --max-worker-restart 100
