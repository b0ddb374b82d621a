"""The table compiles, and says what the result says."""

import shutil
import subprocess

import pytest

from genbound._analyze.result import comparison_page
from genbound._results.writers import as_latex
from tests.views import records


def test_the_table_holds_the_bounds():
    table = as_latex(records.report()._page())
    assert r"holdout & $2.45\,\%$" in table
    assert r"covering & $100\,\%$ & $1{,}110$ & $2.5\times10^{11}$" in table
    assert all(rule in table for rule in (r"\toprule", r"\midrule", r"\bottomrule"))


def test_a_formula_keeps_its_symbols():
    table = as_latex(records.measures()._page())
    assert r"$\|$f(1; w\textsuperscript{2})$\|$\textsubscript{1}" in table
    assert "U+" not in table


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="pdflatex or pdftotext is absent",
)
def test_every_table_compiles_and_names_stay_text(tmp_path):
    results = [
        records.report(),
        records.report(verdict=None, bounds={}),
        records.awkward_report(),
        records.norms([*records.AWKWARD, "[1em]", "*", *(f"deep{i}" for i in range(120))]),
        records.certificate(),
        records.measures(),
        records.study(),
        records.study(scores=()),
    ]
    pages = [
        *(result._page() for result in results),
        comparison_page(dict(zip(records.AWKWARD, results, strict=True))),
    ]
    tables = "\\clearpage\n".join(map(as_latex, pages))
    assert tables.isascii()
    (tmp_path / "paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{tables}"
        "\\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout
    assert "Float too large" not in run.stdout
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path).decode()
    for part in ("<script>alert(1)</script>", r"\input{absent}", "[1em]", "[U+732B]", "deep119"):
        assert part in text
