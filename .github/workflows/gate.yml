name: Gate

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: ./run gate --device cpu
      - if: ${{ !cancelled() }}
        run: '[ ! -f attnfuzz-out/summary.md ] || cat attnfuzz-out/summary.md >> "$GITHUB_STEP_SUMMARY"'
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: attnfuzz-cpu
          path: attnfuzz-out

  # This job needs a runner with a GPU and the CUDA Toolkit. Its condition skips pull requests from forks, but
  # such a pull request can edit the condition, so it does not protect the runner. A repository setting does:
  # under Settings > Actions > General > "Approval for running fork pull request workflows from contributors",
  # choose "Require approval for all external contributors".
  gpu:
    if: ${{ vars.GPU_RUNNER != '' && !github.event.pull_request.head.repo.fork }}
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: ./run gate --device cuda --cases 5000
      - if: ${{ !cancelled() }}
        run: '[ ! -f attnfuzz-out/summary.md ] || cat attnfuzz-out/summary.md >> "$GITHUB_STEP_SUMMARY"'
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: attnfuzz-gpu
          path: attnfuzz-out
