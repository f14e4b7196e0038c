"""The code of the README and the docs, on a small houses.csv."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from kedro.framework.project import pipelines
from kedro.framework.session import KedroSession
from kedro.framework.startup import bootstrap_project

from evenband.commands.app import main

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def find_blocks(page, language):
    actual = re.findall(rf"^```{language}\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE)
    # A block that is headed by a path is a file, which tests/pipelines runs.
    return [block for block in actual if not re.match(r"# \S+/\S+\n", block)]


def find_commands(page, start):
    lines = [line for block in find_blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


@pytest.mark.parametrize(
    "name",
    [n for n, p in PAGES.items() if find_blocks(p, "python") or find_commands(p, "evenband")],
)
@pytest.mark.slow
def test_a_pages_examples_run(name, houses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    houses[:300].to_csv("houses.csv", index=False)
    houses[300:].to_csv("new.csv", index=False)
    for _, *arguments in find_commands(PAGES[name], "evenband"):
        if arguments[0] not in ("compare", "run"):
            with pytest.raises(SystemExit) as exit_info:
                main(arguments)
            assert exit_info.value.code == 0
    Path("example.py").write_text("\n".join(find_blocks(PAGES[name], "python")), encoding="utf-8")
    runpy.run_path("example.py")


@pytest.mark.slow
def test_compare_runs_as_documented_and_keeps_a_hostile_name_as_text(houses, tmp_path):
    (command,) = find_commands(PAGES["your-own-table.md"], "evenband compare")
    target = "<i>${price}</i>"
    houses[:150].rename(columns={"price": target}).to_csv(tmp_path / "houses.csv", index=False)
    arguments = [target if word == "price" else word for word in command]
    done = subprocess.run(
        [sys.executable, "-m", *arguments, "--seeds", "2"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    results = pd.read_csv(tmp_path / "data" / "08_reporting" / "results.csv")
    assert len(results) == 10 and results["coverage"].mean() == pytest.approx(90, abs=10)
    page = (tmp_path / "data" / "08_reporting" / "report.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;${price}&lt;/i&gt; in houses.csv" in page and target not in page


@pytest.mark.parametrize(
    "command",
    [c for p in PAGES.values() for c in find_commands(p, ("kedro run", "evenband run"))],
    ids=" ".join,
)
@pytest.mark.slow
def test_each_run_command_builds_its_pipeline(command):
    """Most need downloads or hours. tests/pipelines runs their options at small sizes."""
    from evenband.cli import run

    bootstrap_project(ROOT)
    options = run.make_context("run", command[2:]).params
    with KedroSession.create(
        ROOT, env=options["env"] or "base", runtime_params=options["params"]
    ) as session:
        session.load_context()
        assert pipelines[options["pipeline"]].nodes


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    directory = ROOT if name == "README.md" else ROOT / "docs"
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[name])
    assert [link for link in links if not (directory / link).exists()] == []


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ("reproduction_tables", ["reproduction.md"]),
        ("peer_tables", ["README.md", "results.md"]),
        ("decisions", ["decisions.md"]),
    ],
)
def test_the_tables_are_those_of_the_committed_results(script, names, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    rewrite_page = runpy.run_path(str(ROOT / "benchmarks" / f"{script}.py"))["rewrite_page"]
    for page in map(PAGES.get, names):
        assert "<!-- table:" in page and rewrite_page(page) == page
