name: Weekly

on:
  schedule:
    - cron: "17 2 * * 6"

permissions:
  contents: read

concurrency:
  group: weekly

jobs:
  npu:
    name: NPU
    uses: ./.github/workflows/matrix.yml
    with:
      tier: weekly
    secrets:
      kubeconfig: ${{ secrets.KUBECONFIG }}
