"""Reading files as text, or as named columns of cells."""

import shutil
import tempfile
from pathlib import Path

from nonlin.extras import require
from nonlin.studies.columns import as_array
from nonlin.studies.delimited import Columns, parse_table

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
# In memory, a table takes about twenty times the size of its CSV file.
_MOST_BYTES = 10**9
_PARQUET_MARK = b"PAR1"
_OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# All cells are read as text, so that `read_column` decides their types and reports doubts.
_PARQUET = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM read_parquet(?)"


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


def read_table(path: Path, encoding: str = "utf-8") -> Columns:
    """Every cell is a string, or None."""
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, and the limit is {_MOST_BYTES:,}. "
            "Save a sample of its rows, or pass arrays."
        )
    with path.open("rb") as file:
        if file.read(len(_PARQUET_MARK)) == _PARQUET_MARK:
            return _read_parquet(path)
    return parse_table(read_text(path, encoding), str(path))


def _read_parquet(path: Path) -> Columns:
    require("studies", "duckdb")
    import duckdb

    # DuckDB gets a copy, because it would take the user's file name for a pattern or an address.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as database:
        copy = shutil.copyfile(path, Path(folder, "table"))
        try:
            found = database.execute(_PARQUET, [str(copy)]).fetchnumpy()
        except duckdb.Error as error:
            reason = " ".join(str(error).replace(str(copy), str(path)).splitlines()[:3])
            raise ValueError(f"Cannot read {path} as a table. {reason:.400}") from None
    return Columns({name: as_array(column) for name, column in found.items()})
