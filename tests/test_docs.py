"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from nybble.cli import build_parser

from support.public_api import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs_and_its_assertions_hold(code):
    assert "assert " in code
    exec(code, {})


def test_each_command_parses_and_a_synopsis_names_real_flags():
    blocks = re.findall(r"```sh\n(.*?)```", "".join(page.read_text() for page in PAGES), re.DOTALL)
    lines = re.findall(r"^nybble .*(?:\n +.*)*", "".join(blocks), re.MULTILINE)
    assert len(lines) > 8
    for line in lines:
        _, command, *arguments = shlex.split(line, comments=True)
        if "[" in line:
            assert set(re.findall(r"--[\w-]+", line)) <= set(
                commands()[command]._option_string_actions
            )
        else:
            assert build_parser().parse_args([command, *arguments]).command == command


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"
