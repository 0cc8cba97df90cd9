"""CSV files."""

import numpy as np

from convline.labels import Label
from convline.storage.files import read_csv, write_csv


def test_csv_escapes_formulas_in_every_non_numeric_cell(tmp_path):
    path = tmp_path / "table.csv"
    cells = ["=1+A1", Label(("@sum", "rust")), -1e-05, np.float32(-1e-05), None]
    write_csv(path, list("abcde"), [cells])
    assert path.read_text().splitlines()[1] == "'=1+A1,'@sum;rust,-1e-05,-1e-05,"
    (row,) = read_csv(path)
    assert list(row.values()) == ["=1+A1", "@sum;rust", "-1e-05", "-1e-05", ""]
