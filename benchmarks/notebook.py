"""Runs the example notebook in Jupyter, with PyTorch. It needs the extra `notebook`."""

from pathlib import Path

import nbclient
import nbformat


def main(work):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples" / "pytorch.ipynb", 4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=work)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        print(output.get("text") or output["data"]["text/plain"], end="\n\n")
