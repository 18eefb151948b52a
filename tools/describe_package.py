"""Writes the metadata that installing would, so that the checkout runs from PYTHONPATH alone.

Methods and streams are found by their entry points, and pip needs a network to install them.
"""

import sys
import tomllib
from pathlib import Path


def describe(pyproject: Path, site: Path) -> None:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    folder = site / f"{project['name']}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]\n", *(f"{name} = {target}\n" for name, target in entries.items())]
    (folder / "entry_points.txt").write_text("".join(lines))


if __name__ == "__main__":
    describe(Path("pyproject.toml"), Path(sys.argv[1]))
