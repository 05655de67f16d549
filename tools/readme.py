"""Write README.md and its pictures from nbs/index.ipynb."""

import re
from pathlib import Path

import nbformat
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]


def render() -> dict[str, bytes]:
    """The README and each picture in it, by their paths from the root."""
    resources = {"output_files_dir": "nbs/images", "unique_key": "readme"}
    notebook = nbformat.read(ROOT / "nbs/index.ipynb", as_version=4)
    notebook.metadata["language_info"] = {"name": "python"}  # which nbdev-clean removes
    text, resources = MarkdownExporter().from_notebook_node(notebook, resources)
    text = re.sub(r"\]\((?!https?:|#|nbs/)", "](nbs/", text)  # links are relative to the notebook
    text = re.sub(r"\n\s*\n", "\n\n", text.replace("![png]", "![The result]"))
    return {"README.md": text.strip().encode() + b"\n", **resources["outputs"]}


if __name__ == "__main__":
    for old in ROOT.glob("nbs/images/readme*"):
        old.unlink()
    for path, content in render().items():
        (ROOT / path).parent.mkdir(exist_ok=True)
        (ROOT / path).write_bytes(content)
