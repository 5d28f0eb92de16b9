"""Run the guide's examples, and write the tables and figures that follow them on the page."""

import ast
import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"
EXAMPLE = re.compile(
    r"```python\n(.*?)```\n\n(?:(?:```\{include\} |!\[.*?\]\()(guide/[\w.]+))?", re.S
)

if __name__ == "__main__":
    matplotlib.use("Agg")
    names = {}
    with TemporaryDirectory() as folder, chdir(folder):
        for code, shown in EXAMPLE.findall((DOCS / "guide.md").read_text("utf-8")):
            *steps, last = map(ast.unparse, ast.parse(code).body)
            exec("\n".join([*steps, f"result = {last}"]), names)
            if shown.endswith(".png"):
                pyplot.savefig(DOCS / shown, dpi=110, bbox_inches="tight")
            elif shown:
                table = names["result"].to_markdown(index=False, floatfmt=".2g")
                (DOCS / shown).write_text(table + "\n", "utf-8")
            pyplot.close("all")
