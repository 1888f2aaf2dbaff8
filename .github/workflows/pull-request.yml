# The pr tier: first on the emulated device, and then on NPUs. Any repository can call it; see docs/ci.md.
name: Emulated, then NPU

on:
  workflow_call:
    inputs:
      against-base: {type: boolean, default: false, description: Judge each case against the base too}
      packages: {type: string, default: "", description: "What your own checks import, one to a line"}
    secrets:
      harness-token: {required: false, description: "Reads this repository, if it is private"}
      hf-token: {required: false, description: For gated models}

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  emulated:
    name: Emulated
    uses: ./.github/workflows/matrix.yml
    with:
      tier: pr
      emulate: true
      # GitHub checks out the merge, whose first parent is the base.
      against: ${{ inputs.against-base && 'HEAD^1' || '' }}
      packages: ${{ inputs.packages }}
    secrets:
      harness-token: ${{ secrets.harness-token }}

  # No label starts a run: GitHub would show that run, in which nothing is tested, in place of the real one.
  # A label also outlives a push. Only a maintainer can re-run, and a re-run is of one commit.
  approval:
    name: Approval
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: read # to see its labels as they are now
    steps:
      - name: Require a maintainer's approval for a fork's commit
        if: github.event.pull_request.head.repo.full_name != github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          labels=$(gh api "repos/$GITHUB_REPOSITORY/pulls/$NUMBER" --jq '.labels[].name')
          if [ "$GITHUB_RUN_ATTEMPT" = 1 ] || ! grep -qx npu-approved <<< "$labels"; then
            echo "To run this commit on NPUs, a maintainer adds the label npu-approved and re-runs the failed jobs."
            exit 1
          fi

  cards:
    name: Cards
    needs: [emulated, approval]
    uses: ./.github/workflows/matrix.yml
    with:
      tier: pr
      against: ${{ inputs.against-base && 'HEAD^1' || '' }}
      packages: ${{ inputs.packages }}
    secrets:
      harness-token: ${{ secrets.harness-token }}
      hf-token: ${{ secrets.hf-token }}

  report:
    name: Report
    needs: [emulated, approval, cards]
    # Never skipped for a failure before it: GitHub counts a skipped job as a passed check.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - env:
          EMULATED: ${{ needs.emulated.result }}
          APPROVAL: ${{ needs.approval.result }}
          CARDS: ${{ needs.cards.result }}
        run: |
          echo "Emulated device: $EMULATED. Approval: $APPROVAL. NPUs: $CARDS."
          [ "$CARDS" = success ]
