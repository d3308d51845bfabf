"""The manual's commands and snippets run, at the `debug` size, and its links lead somewhere."""

import importlib.util
import json
import os
import re
import shlex

import pytest

from docs import write_reference
from tests.helpers import ROOT, cli, python, quick_first

PAGES = [
    "README.md",
    *(
        f"docs/{n}.md"
        for n in (
            "configuration",
            "deployment",
            "experiments",
            "extending",
            "methods",
            "planning",
            "tutorial",
        )
    ),
]
SMALL = ["--configs", "debug", "--steps", 80, "--updates", 4]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > 20 and [link for link in links if not link.exists()] == []


def test_the_reference_is_what_the_docstrings_say():
    assert write_reference.PAGE.read_text("utf-8") == write_reference.reference(), "Run make docs."


@pytest.mark.parametrize("page", quick_first(1, PAGES))
def test_the_commands_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(
        r"^\$ ((?:python|tfwm) .*)", "".join(blocks(page, "console")), re.MULTILINE
    )
    assert commands
    for command in commands:
        program, *words = shlex.split(command, comments=True)
        if "dmc_" in command and not importlib.util.find_spec("dm_control"):
            continue  # It has no wheels for every Python.
        if words[0] == "train.py":
            assert cli("train", *words[1:], *SMALL) == 0, command
        elif words[0] == "sweep":
            assert cli(*words, *SMALL, "--dry_run") == 0, command
        elif program == "tfwm":
            assert cli(*words) == 0, command
        else:
            python(*words)
    if page == "docs/deployment.md":
        *runtimes, loop = blocks(page, "python")
        for runtime in runtimes:
            exec(runtime + loop, {})


def test_the_python_of_the_readme_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(shrunk("".join(blocks("README.md", "python"))), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/python.md", "docs/extending.md"])
def test_the_python_of_a_page_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "".join(blocks(page, "python"))
    assert python("-c", shrunk(script), cwd=tmp_path)


@pytest.mark.slow
def test_the_way_from_a_log_to_a_controller_holds_the_set_point(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "exchanger.yaml").write_text(*blocks("docs/plant.md", "yaml"))
    for command in "".join(blocks("docs/plant.md", "console")).splitlines():
        _, program, *words = shlex.split(command)
        briefly = ["--updates", 300] if words[0] == "train" else []
        assert python(*words) == "" if program == "python" else cli(*words, *briefly) == 0
    exec(*blocks("docs/plant.md", "python"), names := {})
    assert abs(names["plant"].outlet - 66) < 0.7 and not names["fault"] and names["novelty"] < 1


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    cells = json.loads((ROOT / "examples" / "tutorial.ipynb").read_text())["cells"]
    script = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    output = python("-c", shrunk(script), cwd=tmp_path, env=os.environ | {"MPLBACKEND": "agg"})
    assert "litres" in output and (tmp_path / "tank_export" / "saved_model.pb").exists()


def shrunk(script):
    small = re.sub(r"steps=\d+", "steps=80", script).replace("configs=[", 'configs=["debug", ')
    assert "debug" in small
    return small
