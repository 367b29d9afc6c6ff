"""A small table in several file formats, and a function that loads file content as `data=points` does."""

import io
import zipfile

import numpy as np
import pandas as pd

from ifsgen.config import DataConfig
from ifsgen.data import load

POINTS = np.random.default_rng(0).normal(size=(60, 2)).round(4)
CSV_ROWS = "".join(f"{x},{y}\n" for x, y in POINTS)
CSV = "x,y\n" + CSV_ROWS
DECIMAL_COMMA_CSV = CSV.replace(",", ";").replace(".", ",")
CSV_WITH_NAMES = "name,x,y\n" + "".join(f'"Smith, J; no. {i}",{x},{y}\n' for i, (x, y) in enumerate(POINTS))


def load_content(directory, content, file_name="table.csv", **options):
    """Write `content`, text or bytes, to a file in `directory`, and load it with these `DataConfig` options."""
    path = directory / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load(DataConfig(name="points", path=str(path), **options), 0)


def replace_line(text, line_number, line):
    """Return `text` with one line replaced, counting from 1, and without its final line feed."""
    lines = text.splitlines()
    lines[line_number - 1] = line
    return "\n".join(lines)


def save_to_bytes(save, *args, **kwargs):
    """Return what `save(file, *args, **kwargs)` writes to `file`."""
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


def create_zip(members):
    """Return a ZIP archive of `members`, a mapping from file names to their content."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_workbook(sheets, hidden=()):
    """Return an .xlsx file of `sheets`, a mapping from sheet names to rows. `hidden` lists the sheets to hide."""
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, index=False)
        for name in hidden:
            writer.sheets[name].sheet_state = "hidden"
    return file.getvalue()
