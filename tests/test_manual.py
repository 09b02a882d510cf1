"""Checks the manual's links and paths, and runs the `opforge` lines of its `sh` blocks.

Each page runs in a folder of its own.

- A line must exit 0, unless its comment is `# exit N`. It may end with `> FILE`.
- A block whose first line is a comment that holds only a file's name is written to that file. A
  page also gets examples/, such files from the other pages, and those of manual_files.py.
- Below `<!-- not run: REASON -->`, a block's lines are only parsed.
- `check` and `bench` are cut down to a few calls of one op.
"""

import functools
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
import typer
from conftest import missing
from manual_files import MAKERS

from opforge.api.parameters import is_program
from opforge.checker.bench.workloads import FOLDER, built_in_names
from opforge.cli.main import UNSUPPORTED, _application, main
from opforge.core.paths import DATA
from opforge.runner.catalog import load_catalog

PAGES = [DATA / "README.md", *sorted((DATA / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//|/\*) ([\w/-]+(?:\.\w+)+)(?: \*/)?\n")
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]+))?\)")
SOURCE_FOLDERS = "benchmarks|checker|cli|core|exporter|generated|generator|runner|templates|tests"
SOURCE_PATH = re.compile(rf"(?:`|python )((?:{SOURCE_FOLDERS})/[\w./*-]*)[` \n]")


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def commands(language, text):
    lines = text.replace("\\\n", " ").splitlines() if language == "sh" else []
    return [line for line in lines if line.startswith("opforge ")]


SHOWN_FILES = {
    named[1]: text
    for page in PAGES
    for _, _, text in blocks(page)
    if (named := FILE_NAME.match(text))
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def provide(line):
    """Makes the files that the line names, unless the page has."""
    for name in re.findall(r"[\w/-]+(?:\.\w+)+", line):
        if Path(name).exists():
            continue
        if name in MAKERS:
            MAKERS[name](Path(name))
        elif name in SHOWN_FILES:
            write(name, SHOWN_FILES[name])


def parsed(words):
    command = typer.main.get_command(_application(words[:1])).commands[words[0]]
    return command.make_context(words[0], words[1:]).params


def without(words, *options):
    return [
        w for before, w in zip(["", *words], words, strict=False) if not {before, w} & {*options}
    ]


def shorter_check(words, given):
    patterns = list(given["patterns"] or [])
    if given["cases"] or any(map(is_program, patterns)):
        return words
    if ".py" in (given["against"] or "") and not patterns:
        return [*words, "--count", "12"]
    op = load_catalog(given["registry"]).select(patterns or ["neg"])[0]
    kept = [word for word in without(words, "--budget", "--shard") if word not in patterns]
    dtype = [] if "--dtype" in words else ["--dtype", "f32"]
    return [*kept, op.schema.name, *dtype, "--count", "3", "--jobs", "1"]


def shorter_bench(words, given):
    if ".py" in (given["against"] or ""):
        return [*words, "--turns", "1"]
    subject = given["words"][0] if given["words"] else "facts"
    words = [*words, *([] if given["words"] else [subject]), "--turns", "1"]
    if subject in built_in_names() and (path := FOLDER / f"{subject}.jsonl").exists():
        counts = Counter(re.findall(r'"op": ?"(.*?)"', path.read_text()))
        wanted = [pattern for listed in given["ops"] or [] for pattern in listed.split(",")]
        names = [op.schema.name for op in load_catalog().select(wanted)]
        words = [*without(words, "--op"), "--op", min(filter(counts.get, names), key=counts.get)]
    if given["backend"] == "cpu":  # the other peers take seconds to import
        words += ["--against", "numpy"]
    return words


def run(line, capsys):
    words = shlex.split(line, comments=True)[1:]
    words, output = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    provide(line.partition(" #")[0])
    if shorter := {"check": shorter_check, "bench": shorter_bench}.get(words[0]):
        words = shorter(words, parsed(words))
    status = main(words)
    out, errors = capsys.readouterr()
    expected = int(marked[1]) if (marked := re.search(r"# exit (\d+)", line)) else 0
    if status == UNSUPPORTED != expected and "install" in out + errors:
        missing(f"a tool for `{line}` ({errors.strip()})")
    assert status == expected, f"{line}\nrun as: {shlex.join(words)}\n{out[-2000:]}{errors}"
    if output:
        write(output, out)


@functools.cache
def anchors(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted({*PAGES, *DATA.glob("*.md")}), ids=lambda page: page.stem)
def test_the_links_and_paths_on_a_page_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = [] if page.stem == "CHANGELOG" else SOURCE_PATH.findall(text)  # it names removed ones
    broken = [path for path in paths if not any(DATA.glob(path))]
    for path, anchor in set(LINK.findall(BLOCK.sub("", text))):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}" if anchor else path)
    assert not broken


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(commands(*block[1:]) for block in blocks(page))],
    ids=lambda page: page.stem,
)
def test_the_commands_on_a_page_work(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "examples", "examples")
    for not_run, language, text in blocks(page):
        if named := FILE_NAME.match(text):
            write(named[1], text)
        for line in commands(language, text):
            if not_run:
                parsed(shlex.split(line, comments=True)[1:])
            else:
                run(line, capsys)
