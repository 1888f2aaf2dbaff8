#!/usr/bin/env bash
# Installs the harness for a job that only plans or reports. It leaves out lm-eval, which is most of the download.
set -euo pipefail
python -m pip install --quiet --disable-pip-version-check uv==0.14.0
python -m uv venv --quiet _npu-matrix/.venv
echo lm-eval > _npu-matrix/excludes.txt
python -m uv pip install --quiet --python _npu-matrix/.venv \
    --requirements _npu-matrix/plan/requirements.txt --excludes _npu-matrix/excludes.txt
