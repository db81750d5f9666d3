# Runs the pipeline, applies the gate, and compares a pull request's release with that of its base branch.
# Rows and earlier results come from the project's DVC remote. Add its credentials to `env` as secrets.
name: reprotune

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  train:
    runs-on: ubuntu-latest
    env:
      BASE: ${{ github.event.pull_request.base.sha }}
      HF_TOKEN: ${{ secrets.HF_TOKEN }} # only a private or gated model needs it
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: pip install --requirement requirements.txt
      - name: Fetch the rows and finished results
        run: |
          if [ -n "$(dvc remote list)" ]; then
            dvc pull --allow-missing
          fi
      - name: Run the pipeline up to the release, which is not uploaded
        run: dvc repro release
      - name: Compare
        run: |
          if [ -n "$BASE" ] && git cat-file -e "$BASE:metrics/report.json" 2>/dev/null; then
            git tag --force base "$BASE"
            echo "AGAINST=base" >> "$GITHUB_ENV"
            reprotune compare base workspace --markdown >> "$GITHUB_STEP_SUMMARY"
          else
            dvc metrics show metrics/report.json --md >> "$GITHUB_STEP_SUMMARY"
          fi
      - name: Apply the gate
        run: reprotune gate ${AGAINST:+--against "$AGAINST"}
