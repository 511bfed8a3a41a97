"""Format the summary as a LaTeX table."""

import re
import unicodedata
from typing import Any

from sb3_twotimescale.experiments.tables import Table, make_aggregate_table, make_summary_tables

# pdfLaTeX supports Greek letters only in math mode, and has no command for those that look like Latin letters.
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def _get_greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    name = name.capitalize() if letter.isupper() else name.lower()
    return f"$\\{name}$"


_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{letter: _get_greek_command(letter) for letter in _GREEK_LETTERS},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # at the start of a row, [ and * would be parsed as arguments of the preceding line break
    "*": "{*}",
    "−": "$-$",
    "–": r"\textendash{}",
    "₀": "$_0$",
}


def escape_latex(text: str) -> str:
    """Collapse the whitespace of ``text``, and escape it so that LaTeX prints it literally."""
    single_line = " ".join(text.split())
    escaped = single_line.translate(str.maketrans(_ESCAPES))
    return re.sub(r"-(?=-)", "-{}", escaped)  # prevents the ligatures -- and ---


def render_latex_table(summary_rows: list[dict[str, Any]], aggregate_rows: list[dict[str, Any]]) -> str:
    """Return a ``booktabs`` ``tabular`` with a section for each env and one for the aggregate.

    :param summary_rows: the rows of ``summary.csv``
    :param aggregate_rows: the rows of ``aggregate.csv``
    """
    sections = list(make_summary_tables(summary_rows).items())
    columns = list(dict.fromkeys(name for _, table in sections for name in table.header))
    if aggregate_rows:
        table = make_aggregate_table(aggregate_rows)
        header = ["Final IQM" if name == "Normalised IQM" else name for name in table.header]
        sections.append((f"Normalised, over {aggregate_rows[0]['envs']} environments", Table(header, table.rows)))

    alignment = "l" + "r" * (len(columns) - 1)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _format_row(columns)]
    for heading, table in sections:
        lines.append(r"\midrule")
        lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\textit{{{escape_latex(heading)}}}}} \\")
        for row in table.rows:
            cells_by_column = dict(zip(table.header, row, strict=True))
            lines.append(_format_row([cells_by_column.get(name, "") for name in columns]))
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _format_row(cells: list[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"
