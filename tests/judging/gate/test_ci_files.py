"""The GitHub Action and the examples for CI."""

import os
import shutil
import sys

import pytest
from ruamel.yaml import YAML

from tests import tools
from tests.judging.races import seeded_races
from tests.surface.reporting import habits

ACTION = tools.ROOT / "action.yml"
GITHUB = tools.ROOT / "docs" / "examples" / "github-workflow.yml"
GITLAB = tools.ROOT / "docs" / "examples" / "gitlab-ci.yml"


@pytest.mark.parametrize(
    ("file", "schema"),
    [(ACTION, "github-actions"), (GITHUB, "github-workflows"), (GITLAB, "gitlab-ci")],
)
def test_each_file_fits_its_schema(file, schema):
    tools.run(sys.executable, "-m", "check_jsonschema", "--builtin-schema", schema, file)


def test_the_example_passes_actionlint_against_the_actions_own_inputs(tmp_path):
    actionlint = shutil.which("actionlint") or pytest.skip("actionlint is not installed")
    tools.run("git", "init", "-q", tmp_path)
    shutil.copy(ACTION, tmp_path)
    workflow = tmp_path / ".github" / "workflows" / "example.yml"
    workflow.parent.mkdir(parents=True)
    tools.run(actionlint, GITHUB)
    for input_name, status in (("baseline:", 0), ("basline:", 1)):
        local = GITHUB.read_text().replace("OWNER/bento@main", "./")
        workflow.write_text(local.replace("baseline:", input_name))
        tools.run(actionlint, cwd=tmp_path, status=status)


def test_the_actions_script_gates_and_writes_the_summary(tmp_path):
    script = YAML(typ="safe").load(ACTION)["runs"]["steps"][-1]["run"]
    program = habits.build(tmp_path / "my program")
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv" / "bin").symlink_to(os.path.dirname(sys.executable))

    def step(count, arguments, status, test="check", command=None):
        variables = {
            "BENTO_TEST": test,
            "BENTO_FOLDER": str(tmp_path),
            "BENTO_COMMAND": command or f"'{program}' 'pool; $HOME' tidy {count}",
            "BENTO_BASELINE": "pm.json" * (test == "check"),
            "BENTO_ARGUMENTS": arguments,
            "GITHUB_OUTPUT": str(tmp_path / "outputs"),
            "GITHUB_STEP_SUMMARY": str(tmp_path / "job.md"),
        }
        shell = "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c"
        tools.run(*shell, script, env=variables, cwd=tmp_path, status=status)

    step(10, "--update --limit clflush=0", 0)
    step(20, "", 1)
    assert (tmp_path / "outputs").read_text() == "status=0\nstatus=1\n"
    assert "bento check: failed" in (tmp_path / "job.md").read_text()
    assert all((tmp_path / name).exists() for name in ("junit.xml", "bento.sarif", "pool; $HOME"))
    step(3, "--checker 'true {}' --budget 5", 0, "crashtest")
    assert "no bug" in (tmp_path / "crashes.html").read_text()
    racy = f"'{seeded_races.build('seeded', tmp_path)}' mutex_unflushed racy pool"
    step(0, "--budget 1", 1, "races", racy)
    assert "1 race" in (tmp_path / "crashes.html").read_text()
