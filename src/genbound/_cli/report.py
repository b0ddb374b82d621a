"""`genbound report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genbound._base.errors import InputError
from genbound._base.files import check_outputs
from genbound._cli import options
from genbound._cli.output import emit, write_views


def command(
    results: Annotated[
        list[Path],
        Argument(metavar="RESULT.json...", help="Saved results, or the folders that hold them."),
    ],
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
    pdf: Annotated[
        Path | None,
        Option(help="Write the figures here, one to a page.", rich_help_panel="Output"),
    ] = None,
) -> None:
    """Redraw saved results, and lay several over each other. It needs no model and no data."""
    from genbound._analyze.comparison import comparison_page
    from genbound._results.result import result_file
    from genbound._results.terminal import show
    from genbound._verify import read_result

    files = [result_file(path) for path in results]
    check_outputs(json, html, latex, pdf, inputs=files)
    if json is not None and len(files) > 1:
        raise InputError("--json writes one result in today's format. Name only one.")
    records = [read_result(file) for file in files]
    if len(records) == 1:
        page = records[0]._page()
    else:
        page = comparison_page(dict(zip(_names(files), records, strict=True)))
    write_views(page, html=html, latex=latex, pdf=pdf)
    if json is None:
        show(page)
    else:
        emit(records[0], json=json)


def _names(files: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the results apart."""
    from genbound._results.result import FOLDER_FILES

    paths = [file.absolute() for file in files]
    parts = [p.parent.parts if p.name in FOLDER_FILES else (*p.parent.parts, p.stem) for p in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    if len(set(paths)) < len(paths):
        raise InputError("One result is named twice. Give each once.")
    return [str(file) for file in files]
