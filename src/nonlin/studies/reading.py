"""Files as text, or as named columns of cells."""

import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from nonlin.studies.checks import require
from nonlin.studies.columns import as_array

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
_PARQUET_MARK = b"PAR1"
_EMPTY_LINES = re.compile(r'^[ \t,;|"]*\n', re.MULTILINE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_PARQUET = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM read_parquet(?)"
# Types and the header are decided here, where a doubt can become a message.
_CSV = "SELECT * FROM read_csv(?, all_varchar = true, header = false, comment = '')"
_SKIPPED = "SELECT SkipRows FROM sniff_csv(?, all_varchar = true, header = false, comment = '')"
# DuckDB takes any number of narrower rows at the top for a title.
_MOST_TITLE_ROWS = 20
_RECTANGULAR = "Every row needs the same number of cells, between commas, semicolons, tabs or bars."


def read_text(path: Path, encoding: str = "utf-8") -> str:
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"There is no encoding called {encoding!r}.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as UTF-8 text or CSV, or give its encoding, "
            "such as cp1252 or utf-16."
        )
    return text


def read_table(path: Path, encoding: str = "utf-8") -> dict[str, np.ndarray]:
    """Every cell is a string, or None."""
    require("duckdb")
    import duckdb

    with path.open("rb") as file:
        is_parquet = file.read(len(_PARQUET_MARK)) == _PARQUET_MARK
    # DuckDB gets a copy, because it would take the user's file name for a pattern or an address.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as database:
        copy = Path(folder, "table")
        if is_parquet:
            shutil.copyfile(path, copy)
        else:
            copy.write_text(_EMPTY_LINES.sub("", read_text(path, encoding) + "\n"), "utf-8")
        try:
            found = database.execute(_PARQUET if is_parquet else _CSV, [str(copy)]).fetchnumpy()
            skipped = 0 if is_parquet else database.execute(_SKIPPED, [str(copy)]).fetchall()[0][0]
        except duckdb.Error as error:
            reason = " ".join(str(error).replace(str(copy), str(path)).splitlines()[:3])
            raise ValueError(f"Cannot read {path} as a table. {reason:.400}") from None
    if skipped > _MOST_TITLE_ROWS:
        raise ValueError(
            f"Row {skipped + 1} of {path} is wider than those above it. {_RECTANGULAR}"
        )
    columns = {name: as_array(column) for name, column in found.items()}
    return columns if is_parquet else _under_header(path, np.stack(list(columns.values()), 1))


def _under_header(path: Path, cells: np.ndarray) -> dict[str, np.ndarray]:
    is_filled = cells.astype(bool)
    # A spreadsheet pads a title with separators, and a table with empty columns.
    cells, is_filled = cells[:, is_filled.any(0)], is_filled[:, is_filled.any(0)]
    headers = np.flatnonzero(is_filled.sum(1) >= max(2, cells.shape[1] - 1))
    if not headers.size:
        raise ValueError(f"{path} has no row that names two or more columns. {_RECTANGULAR}")
    names = [(name or "").strip() for name in cells[headers[0]]]
    if all(map(_NUMBER.fullmatch, names)) and names != [str(i) for i in range(len(names))]:
        raise ValueError(f"{path} has no header: its first row holds only numbers. Add names.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"The header of {path} has {name!r} {times} times. Is it a row of data?")
    return dict(zip(names, cells[headers[0] + 1 :].T, strict=True))
