name: bento check
description: Fail the build when a program's persistent-memory flushes or fences grow.
branding:
  icon: package
  color: red

inputs:
  command:
    description: The workload to trace, as a shell would split it. No shell runs it.
    required: true
  baseline:
    description: The baseline file. By default, the one that the settings name.
    default: ""
  arguments:
    description: More options for `bento check`, such as `--limit clflush=0`.
    default: ""
  working-directory:
    description: Where to run, and where to start looking for settings.
    default: .

outputs:
  junit:
    description: The path of the JUnit report.
    value: ${{ steps.install.outputs.folder }}/junit.xml
  sarif:
    description: The path of the SARIF report.
    value: ${{ steps.install.outputs.folder }}/bento.sarif
  markdown:
    description: The path of the Markdown summary, which is also added to the job's summary.
    value: ${{ steps.install.outputs.folder }}/summary.md

runs:
  using: composite
  steps:
    - id: install
      name: Install bento
      shell: bash
      run: |
        folder=$(mktemp -d "$RUNNER_TEMP/bento.XXXXXX")
        echo "folder=$folder" >> "$GITHUB_OUTPUT"
        python3 -m venv "$folder/venv"
        "$folder/venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH"

    - id: check
      name: Check flushes and fences
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs arrive as variables, so that their text is never run as part of this script.
      env:
        BENTO_FOLDER: ${{ steps.install.outputs.folder }}
        BENTO_COMMAND: ${{ inputs.command }}
        BENTO_BASELINE: ${{ inputs.baseline }}
        BENTO_ARGUMENTS: ${{ inputs.arguments }}
      run: |
        split='import shlex, sys; print(*shlex.split(sys.argv[1]), "", sep="\0", end="")'
        python3 -c "$split" "$BENTO_ARGUMENTS" > "$BENTO_FOLDER/options"
        python3 -c "$split" "$BENTO_COMMAND" > "$BENTO_FOLDER/workload"
        mapfile -d '' options < "$BENTO_FOLDER/options"
        mapfile -d '' workload < "$BENTO_FOLDER/workload"
        if [ -n "$BENTO_BASELINE" ]; then options+=(--baseline "$BENTO_BASELINE"); fi
        status=0
        "$BENTO_FOLDER/venv/bin/bento" check "${options[@]}" \
          --junit "$BENTO_FOLDER/junit.xml" --sarif "$BENTO_FOLDER/bento.sarif" \
          --markdown "$BENTO_FOLDER/summary.md" -- "${workload[@]}" || status=$?
        if [ -f "$BENTO_FOLDER/summary.md" ]; then
          cat "$BENTO_FOLDER/summary.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"
