# Copy this to .github/workflows/, and ci_bot.py to .github/.
# It formats main after each push, and keeps a pull request from bot/format up to date if the checks pass.
name: Format

on:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: format

jobs:
  format:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ruff "patchkiln @ $PATCHKILN_SOURCE"
        env:
          PATCHKILN_SOURCE: ${{ vars.PATCHKILN_SOURCE }} # the URL of a wheel, or a git+https URL
      - run: ruff format --no-cache .
      - run: python .github/ci_bot.py "$GITHUB_REPOSITORY" bot/format "Format the code"
        env:
          PATCHKILN_URL: ${{ vars.PATCHKILN_URL }}
          PATCHKILN_TOKEN: ${{ secrets.PATCHKILN_TOKEN }}
