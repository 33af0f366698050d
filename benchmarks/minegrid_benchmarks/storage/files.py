"""File names and CSV text that are safe for any user-supplied name."""

import csv
import hashlib
import io
import math
import re
from collections.abc import Sequence
from typing import Any


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def sanitize_file_name(name: str) -> str:
    """Return `name` if it is a safe file name, and otherwise a unique safe variant of it."""
    safe_name = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._-")[:60]
    return name if safe_name == name else f"{safe_name}_{compute_digest(name.encode())}"


def format_csv(records: Sequence[dict[str, Any]]) -> str:
    """Format one row per record. NaN is blank, and a spreadsheet formula gets a leading quote."""
    text = io.StringIO()
    columns = dict.fromkeys(column for record in records for column in record)
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({column: _escape_cell(cell) for column, cell in record.items()})
    return text.getvalue()


def _escape_cell(cell: object) -> object:
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell
