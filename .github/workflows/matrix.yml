# Plan, one job for each shard, then one report. Any repository can call it; see docs/ci.md.
name: Matrix

on:
  workflow_call:
    inputs:
      tier: {type: string, required: true}
      backend: {type: string, default: ascend}
      emulate: {type: boolean, default: false, description: Use the emulated pools}
      keyword: {type: string, default: ""}
      cases: {type: string, default: ""}
      release: {type: string, default: ""}
      against: {type: string, default: "", description: "A revision to build too, and to judge against"}
      record: {type: boolean, default: false, description: Offer new baselines for review}
      packages: {type: string, default: "", description: "What your own checks import, one to a line"}
    secrets:
      harness-token: {required: false, description: "Reads this repository, if it is private"}
      hf-token: {required: false, description: For gated models}
      kubeconfig: {required: false, description: The text of a kubeconfig for the pools with a cluster}

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # One run may call this workflow several times, so the names of artifacts and caches begin with this.
  KIND: ${{ inputs.emulate && 'emulated' || inputs.backend }}-${{ inputs.tier }}
  # A tier that is never scheduled, such as pr, takes the history of another on the same kind of device.
  DEVICE: ${{ inputs.emulate && 'emulated' || inputs.backend }}

jobs:
  plan:
    name: Plan
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      jobs: ${{ steps.shards.outputs.jobs }}
      attempt: ${{ steps.shards.outputs.attempt }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: ${{ inputs.against && '0' || '1' }}
          persist-credentials: false
      # The commit that the caller's `uses:` names, so the harness is pinned with the workflow.
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          token: ${{ secrets.harness-token || github.token }}
          path: _npu-matrix/source
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      # The other jobs get the wheel and the script with the plan.
      - name: Build and install the harness
        env:
          PACKAGES: ${{ inputs.packages }}
        run: |
          if [ ! -f _npu-matrix/source/.github/install-light.sh ]; then
            echo "This GitHub server does not tell a workflow its own repository (job.workflow_sha)."; exit 1
          fi
          python -m pip install --quiet --disable-pip-version-check uv==0.14.0
          python -m uv build --quiet --wheel --no-create-gitignore _npu-matrix/source --out-dir _npu-matrix/plan
          printf '%s\n' ./_npu-matrix/plan/*.whl "$PACKAGES" > _npu-matrix/plan/requirements.txt
          cp _npu-matrix/source/.github/install-light.sh _npu-matrix/plan
          bash _npu-matrix/plan/install-light.sh
      - name: Fetch the records of earlier runs
        uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: _npu-matrix/history
          key: npu-matrix-history-${{ env.KIND }}-${{ github.run_id }}
          restore-keys: |
            npu-matrix-history-${{ env.KIND }}-
            npu-matrix-history-${{ env.DEVICE }}-
      - name: Split into shards
        id: shards
        env:
          TIER: ${{ inputs.tier }}
          BACKEND: ${{ inputs.backend }}
          KEYWORD: ${{ inputs.keyword }}
          CASES: ${{ inputs.cases }}
          RELEASE: ${{ inputs.release }}
          AGAINST: ${{ inputs.against }}
          EMULATE: ${{ inputs.emulate && '--emulate' || '' }}
          RECORD: ${{ inputs.record && '--record' || '' }}
        run: |
          mkdir -p _npu-matrix/history
          _npu-matrix/.venv/bin/npu-matrix shards --tier="$TIER" --backend="$BACKEND" -k="$KEYWORD" \
            --case="$CASES" --release="$RELEASE" --against="$AGAINST" ${EMULATE:+"$EMULATE"} \
            ${RECORD:+"$RECORD"} --previous _npu-matrix/history --out _npu-matrix/plan
          echo "jobs=$(cat _npu-matrix/plan/jobs.json)" >> "$GITHUB_OUTPUT"
          echo "attempt=$GITHUB_RUN_ATTEMPT" >> "$GITHUB_OUTPUT"
      # Each artifact's name has its attempt, so a re-run never has to replace one.
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: plan-${{ env.KIND }}-${{ github.run_attempt }}
          path: _npu-matrix/plan

  shard:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.label }}
    timeout-minutes: ${{ matrix.minutes }}
    # With an empty image the job runs on the runner itself.
    container:
      image: ${{ matrix.image }} # zizmor: ignore[unpinned-images] the pools file names it
      options: ${{ matrix.options }}
    env:
      JOB: _npu-matrix/plan/${{ matrix.name }}.sh
      NPU_MATRIX_COMMAND: _npu-matrix/.venv/bin/npu-matrix
      NPU_MATRIX_GROUP: npu-matrix-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          submodules: ${{ matrix.submodules }}
          persist-credentials: false
      - name: Check out the base
        if: matrix.base
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: ${{ matrix.base }}
          path: _npu-matrix/base
          submodules: ${{ matrix.submodules }}
          persist-credentials: false
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: plan-${{ env.KIND }}-${{ needs.plan.outputs.attempt }}
          path: _npu-matrix/plan
      # The runner sets HOME to /github/home, which has neither the image's pip mirror nor a mounted cache.
      - name: Use the image's own home folder
        if: matrix.image
        run: echo "HOME=$(unset HOME; echo ~)" >> "$GITHUB_ENV"
      - name: Restore the pool's cache
        id: cache
        if: matrix.cache_key
        uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: ${{ matrix.cache_paths }}
          key: npu-matrix-${{ runner.arch }}-${{ matrix.cache_key }}
      - name: Set up the runner
        run: bash "$JOB" set_up
      # In an environment of its own, so that neither stack's pins disturb the other.
      - name: Install the harness
        run: |
          bash "$JOB" python3 -m venv _npu-matrix/.venv
          bash "$JOB" _npu-matrix/.venv/bin/pip install --quiet -r _npu-matrix/plan/requirements.txt
      - name: Install the engine
        run: bash "$JOB" install_engine
      # Now, and not at the job's end, where a red case would keep it from being saved.
      - name: Save the pool's cache
        if: matrix.cache_key && steps.cache.outputs.cache-hit != 'true'
        uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: ${{ matrix.cache_paths }}
          key: npu-matrix-${{ runner.arch }}-${{ matrix.cache_key }}
      - name: Run the cases
        env:
          HUB_TOKEN: ${{ secrets.hf-token }}
          KUBECONFIG_TEXT: ${{ matrix.spanning_case && secrets.kubeconfig || '' }}
        run: |
          if [ -n "$HUB_TOKEN" ]; then export HF_TOKEN=$HUB_TOKEN; fi
          exec bash "$JOB" run_cases
      - name: Fetch what is left of the logs, and free the hosts
        if: always() && matrix.spanning_case
        env:
          KUBECONFIG_TEXT: ${{ secrets.kubeconfig }}
        run: bash "$JOB" free_hosts
      - name: File the results under this attempt
        if: always()
        run: mkdir -p _npu-matrix/{attempts,results} && mv _npu-matrix/results "_npu-matrix/attempts/$GITHUB_RUN_ATTEMPT"
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: always()
        with:
          name: results-${{ env.KIND }}-${{ github.run_attempt }}-${{ matrix.name }}
          path: _npu-matrix/attempts

  report:
    name: Report
    needs: [plan, shard]
    # Never skipped for a failure before it: GitHub counts a skipped job as a passed check.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - name: Require a plan
        if: needs.plan.result != 'success'
        run: echo "There is no plan, so nothing ran. See the job Plan." && exit 1
      - name: Check out the baselines to change
        if: inputs.record
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: plan-${{ env.KIND }}-${{ needs.plan.outputs.attempt }}
          path: _npu-matrix/plan
      - name: Install the harness
        run: bash _npu-matrix/plan/install-light.sh
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          pattern: results-${{ env.KIND }}-*
          merge-multiple: true
          path: _npu-matrix/attempts
      - name: Fetch the records of earlier runs
        uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: _npu-matrix/history
          key: npu-matrix-history-${{ env.KIND }}-${{ github.run_id }}
          restore-keys: |
            npu-matrix-history-${{ env.KIND }}-
            npu-matrix-history-${{ env.DEVICE }}-
      - name: Merge and judge
        env:
          FIRST_ATTEMPT: ${{ needs.plan.outputs.attempt }}
          SHARDS: ${{ needs.shard.result }}
          SAVE: ${{ github.event_name == 'schedule' && '--save-history' || '' }}
        run: |
          cd _npu-matrix
          mkdir -p results history
          # A shard counts as it ended in its last attempt.
          shopt -s nullglob
          for attempt in $(seq "$FIRST_ATTEMPT" "$GITHUB_RUN_ATTEMPT"); do
            for run in "attempts/$attempt"/*; do
              rm -rf "results/${run##*/}" && mv "$run" results/
            done
          done
          .venv/bin/npu-matrix report results --plan plan --history history ${SAVE:+"$SAVE"} --out report \
            --summary "$GITHUB_STEP_SUMMARY"
          if [ "$SHARDS" != success ]; then echo "A shard's job ended in: $SHARDS"; exit 1; fi
      - name: Offer the new baselines
        if: inputs.record
        run: |
          status=0
          _npu-matrix/.venv/bin/npu-matrix offer _npu-matrix/results 2>&1 | tee _npu-matrix/offer.txt || status=$?
          printf '\n### New baselines\n\n%s\n\n' "$(sed 's/^/    /' _npu-matrix/offer.txt)" >> "$GITHUB_STEP_SUMMARY"
          if [ "$status" != 0 ]; then exit "$status"; fi
          echo '*' > _npu-matrix/.gitignore
          git add --all
          git diff --cached --binary > _npu-matrix/report/baselines.patch
          echo 'To take them, run "git apply baselines.patch" with that file of the report artifact.' \
            >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: always() && needs.plan.result == 'success'
        with:
          name: report-${{ env.KIND }}-${{ github.run_attempt }}
          path: _npu-matrix/report
      - name: Keep the records for later runs
        if: ${{ !cancelled() && needs.plan.result == 'success' && github.event_name == 'schedule' }}
        uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: _npu-matrix/history
          key: npu-matrix-history-${{ env.KIND }}-${{ github.run_id }}-${{ github.run_attempt }}
