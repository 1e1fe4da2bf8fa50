# Save as .github/workflows/persistence.yml.
name: persistence

on:
  push:
    branches: [main]
  pull_request:

permissions:
  actions: read # for the SARIF upload, in a private repository
  contents: read
  security-events: write # for the SARIF upload

jobs:
  flushes:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Install llvm-symbolizer, for source lines
        run: sudo apt-get update && sudo apt-get install -y llvm
      - name: Build
        run: make
      - id: bento
        uses: OWNER/bento@main # the repository that you get bento from
        with:
          command: ./build/workload /dev/shm/pool
          baseline: pm-baseline.json
          arguments: --limit clflush=0
      - name: Show failures beside the code
        if: ${{ !cancelled() && (steps.bento.outputs.status == '0' || steps.bento.outputs.status == '1') }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ steps.bento.outputs.sarif }}
          category: bento
