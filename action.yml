name: bento check
description: Fail the build when a program flushes or syncs more, loses data, fails a crash test, or has a race.
branding:
  icon: package
  color: red

inputs:
  test:
    description: The command of bento to run, `check`, `crashtest` or `races`.
    default: check
  command:
    description: The workload to trace, as a shell would split it. No shell runs it.
    required: true
  baseline:
    description: The baseline file. By default, the one that the settings name.
    default: ""
  arguments:
    description: More options, such as `--limit clflush=0` or `--script operations.txt`.
    default: ""
  working-directory:
    description: Where to run, and where to start looking for settings.
    default: .

outputs:
  status:
    description: 0 if it passed, 1 if it found something, and 2 if it could not judge and wrote no report.
    value: ${{ steps.check.outputs.status }}
  junit:
    description: The path of the JUnit report.
    value: ${{ steps.install.outputs.folder }}/junit.xml
  sarif:
    description: The path of the SARIF report.
    value: ${{ steps.install.outputs.folder }}/bento.sarif
  html:
    description: The path of the page of a crash test, or of a search for races.
    value: ${{ steps.install.outputs.folder }}/crashes.html
  markdown:
    description: The path of a check's Markdown summary, which is also added to the job's summary.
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
      name: Run bento
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs arrive as variables, so that their text is never run as part of this script.
      env:
        BENTO_FOLDER: ${{ steps.install.outputs.folder }}
        BENTO_TEST: ${{ inputs.test }}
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
        if [ "${BENTO_TEST:=check}" = crashtest ]; then
          options+=(--all --html "$BENTO_FOLDER/crashes.html")
        elif [ "$BENTO_TEST" = races ]; then
          options+=(--html "$BENTO_FOLDER/crashes.html")
        else
          options+=(--markdown "$BENTO_FOLDER/summary.md")
        fi
        status=0
        "$BENTO_FOLDER/venv/bin/bento" "$BENTO_TEST" "${options[@]}" \
          --junit "$BENTO_FOLDER/junit.xml" --sarif "$BENTO_FOLDER/bento.sarif" \
          -- "${workload[@]}" || status=$?
        if [ -f "$BENTO_FOLDER/summary.md" ]; then
          cat "$BENTO_FOLDER/summary.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        echo "status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
