name: Pull request

on: pull_request

permissions:
  contents: read

concurrency:
  group: npu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  npu:
    name: NPU
    permissions:
      contents: read
      pull-requests: read # to see the label that approves a fork's commit
    uses: ./.github/workflows/pull-request.yml
