"""Lays a sheet out in Markdown and in LaTeX. Whatever a name holds, it stays text."""

import re
from collections.abc import Iterable, Sequence

from cspbench.report.sheets import LABELS, Cell, Sheet

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*`"}  # After a row's end, the first three are options.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"\dag{}",
    }
)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def markdown_table(
    labels: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]
) -> str:
    """With columns of labels and then of numbers. Every cell is already Markdown."""
    rule = ["---"] * len(labels) + ["---:"] * len(numbers)
    return "\n".join(f"| {' | '.join(row)} |" for row in ([*labels, *numbers], rule, *rows))


def markdown(sheet: Sheet) -> str:
    def figures(cell: Cell) -> str:
        return " / ".join(f"{x.text} {x.spread}".strip() for x in cell)

    prefixes = [f"{x.split()[0]} " for x in sheet.orders] if len(sheet.orders) > 1 else [""]
    columns = [prefix + column for prefix in prefixes for column in sheet.columns]
    rows = []
    for name, section in sheet.sections.items():
        rows += [[f"*{name}*", *[""] * (len(LABELS) + len(columns) - 1)]] if name else []
        texts = ([*line.labels, *map(figures, sheet.cells(line))] for line in section)
        rows += [list(map(markdown_text, row)) for row in texts]
    title, notes = markdown_text(sheet.title), " ".join(map(markdown_text, sheet.notes))
    return f"### {title}\n\n{markdown_table(LABELS, columns, rows)}\n\n{notes}\n"


def latex(sheet: Sheet) -> str:
    """A float that needs booktabs, and graphicx to shrink it where it is wider than the page."""

    def row(texts: Iterable[str]) -> str:
        return " & ".join(texts) + r" \\"

    def escaped(text: str) -> str:
        return re.sub(r'(^|\s)"', r"\1``", text.translate(_LATEX)).replace("--", "-{}-")

    def figures(cell: Cell) -> str:
        texts = (
            escaped(x.text) + (rf"\,{{\scriptsize {escaped(x.spread)}}}" if x.spread else "")
            for x in cell
        )
        return re.sub(r"-(?=\d)", "$-$", " / ".join(texts))

    width, count = len(sheet.columns), len(sheet.columns) * len(sheet.orders)
    lines = [r"\toprule"]
    if len(sheet.orders) > 1:
        spans = (rf"\multicolumn{{{width}}}{{c}}{{{x.capitalize()}}}" for x in sheet.orders)
        starts = range(len(LABELS) + 1, len(LABELS) + count + 1, width)
        lines.append(row([*[""] * len(LABELS), *spans]))
        lines.append(" ".join(rf"\cmidrule(lr){{{x}-{x + width - 1}}}" for x in starts))
    headers = [re.sub(r"_(\w)", r"$_\1$", column) for column in sheet.columns]
    lines.append(row([*LABELS, *headers * len(sheet.orders)]))
    for name, section in sheet.sections.items():
        heading = rf"\multicolumn{{{len(LABELS) + count}}}{{l}}{{\emph{{{name}}}}}"
        lines += [r"\midrule", row([heading])] if name else [r"\midrule"]
        lines += [row([*map(escaped, x.labels), *map(figures, sheet.cells(x))]) for x in section]
    return "\n".join(
        [
            r"% \usepackage{booktabs,graphicx}",
            r"\begin{table*}",
            r"\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(LABELS)}{'r' * count}}}",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\caption{{{escaped(' '.join([f'{sheet.title}.', *sheet.notes]))}}}",
            r"\end{table*}",
            "",
        ]
    )
