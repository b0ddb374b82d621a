"""The manual's examples run as written: each page's blocks in order, in an empty folder."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r'^```(python|sh|output|\w+(?= title))(?: title="([^"]+)")?\n(.*?)^```',
    re.DOTALL | re.MULTILINE,
)


def blocks(page):
    """The Python, commands, output and files that a page shows. A `text` block is not run."""
    return BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))


PAGES = ["README.md", *(x.relative_to(ROOT).as_posix() for x in sorted(ROOT.glob("docs/**/*.md")))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_examples_run(page, tmp_path, monkeypatch, cli, capsys, request):
    if page.endswith("engineer.md"):
        for file in (request.getfixturevalue("shared") / "data").glob("adult_*.csv"):
            (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    scripts, names, printed = {}, {"__name__": "__main__"}, ""
    for language, file, code in blocks(page):
        if file:
            scripts[file] = code
            Path(file).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), names)
            printed = capsys.readouterr().out
        elif language == "output":
            for paragraph in code.split("\n\n"):
                assert " ".join(paragraph.split()) in " ".join(printed.split())
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "python":
                    exec(compile(scripts[arguments[0]], page, "exec"), {"__name__": "__main__"})
                else:
                    assert program == "genbound"
                    run = cli(*arguments)
                    printed = run.out
                    expected = re.search(r"# exit status (\d)", line)
                    assert run.status == (int(expected[1]) if expected else 0), run.out + run.err


def test_every_code_is_in_the_table_of_codes():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/**/*.py"))
    used = set(re.findall(r'\b(?:Note|doubt|vouched)\(\s*"([a-z0-9-]+)"', source))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/codes.md").read_text(encoding="utf-8"))
    listed = set(re.findall(r"`(.*?)`", " ".join(rows)))
    assert used - listed == set()
    assert {code for code in listed if f'"{code}"' not in source} == set()
