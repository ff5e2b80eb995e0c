"""Markdown tables, as the docs print them."""


def markdown(frame, style=".3g"):
    def cell(value):
        return "–" if value is None else format(value, style) if isinstance(value, float) else str(value)

    rows = [frame.columns, ["---"] * frame.width, *(map(cell, row) for row in frame.iter_rows())]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
