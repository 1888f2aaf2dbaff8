name: Manual

on:
  workflow_dispatch:
    inputs:
      tier:
        description: How densely to cover, and which pools to use
        type: choice
        options: [nightly, pr, weekly]
      keyword:
        description: "-k: a pytest expression, such as deepseek_ep"
        type: string
      cases:
        description: "--case: IDs with spaces between them"
        type: string
      release:
        description: A vllm-ascend release in place of each pool's own
        type: string
      record:
        description: Record, and offer new baselines for review
        type: boolean

permissions:
  contents: read

jobs:
  npu:
    name: NPU
    uses: ./.github/workflows/matrix.yml
    with:
      tier: ${{ inputs.tier }}
      keyword: ${{ inputs.keyword }}
      cases: ${{ inputs.cases }}
      release: ${{ inputs.release }}
      record: ${{ inputs.record }}
    secrets:
      kubeconfig: ${{ secrets.KUBECONFIG }}
