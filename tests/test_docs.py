"""The docs cover every setting, command and guard, their example settings are valid, and their links resolve."""

import json
import re

import pytest

from harness.gateway import ROOT

DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
FENCED_BLOCK_PATTERN = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
# The TOML in clients.md is for the clients, not for the gateway.
SETTINGS_EXAMPLES = [
    pytest.param(example, id=page.name)
    for page in PAGES
    if page.name != "clients.md"
    for language, example in FENCED_BLOCK_PATTERN.findall(page.read_text())
    if language == "toml"
]


def read_prose(page):
    return FENCED_BLOCK_PATTERN.sub("", page.read_text())


def find_links(page):
    """Returns (path, anchor) for each link from `page` to a file in the repository."""
    matches = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in matches]


def find_code_words(*pages):
    """Returns the words in the inline code of `pages`, excluding fenced blocks."""
    return {
        word for page in pages for code in re.findall("`(.+?)`", read_prose(page)) for word in re.findall(r"\w+", code)
    }


def walk_setting_names(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from walk_setting_names(part)


@pytest.mark.parametrize("example", SETTINGS_EXAMPLES)
def test_example_settings_are_valid(gateway, tmp_path, example):
    (file := tmp_path / "example.toml").write_text(example)
    assert "is valid" in gateway.run_cli("check", "--config", str(file)).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_to_file_and_heading(page):
    def list_anchors(target):
        headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken_links = [
        (target, anchor)
        for target, anchor in find_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert not broken_links


def test_readme_links_to_every_page():
    assert not set(PAGES[1:]) - {target for target, _ in find_links(ROOT / "README.md")}


def test_every_setting_is_documented_in_settings_page_or_linked_page(gateway):
    schema = json.loads(gateway.run_cli("schema").stdout)
    page = DOCS_DIRECTORY / "settings.md"
    assert not {*schema["properties"], *schema["$defs"]["PolicySettings"]["properties"]} - find_code_words(page)
    assert not set(walk_setting_names(schema)) - find_code_words(
        page, *(target for target, _ in find_links(page) if target in PAGES)
    )


def test_every_command_is_in_command_table(gateway):
    commands = set(re.findall(r"^  ([a-z]+)  ", gateway.run_cli("--help").stdout, re.MULTILINE))
    table = read_prose(DOCS_DIRECTORY / "operating.md").split("\n## ")[1]
    assert commands - set(re.findall(r"`(?:spendstop )?([a-z]+)", table)) == {"help"}


def test_every_guard_is_in_error_table_with_its_status():
    guards = re.findall(r'=> \("(\w+)", (\d{3})\)', (ROOT / "crates/core/src/refusal.rs").read_text())
    rows = re.findall(r"^\| (\d{3}) \| (.*?) \|", read_prose(DOCS_DIRECTORY / "errors.md"), re.MULTILINE)
    assert guards
    assert not set(guards) - {(guard, status) for status, cell in rows for guard in re.findall(r"\w+", cell)}
