"""Reads Parquet files and workbooks for the C++ library, which starts this script.

Standard input is a socket. A frame is its kind and its payload's size, as two 64-bit numbers, and
then the payload. The library asks, and this script answers:

- P, a Parquet file's path: N, its columns' names, each ended by a zero byte.
- C, positions of columns, after P: for each batch R, its rows and the file's; and then for each
  column L, lengths; O, offsets of text; and values, as i (int64), u (uint64) or t (text).
- X, a worksheet's name, a zero byte and a path: T, pieces of CSV.
- S, the same with the file's bytes, for a sheet of tables: T again.

The last three answers end with ".". A refusal is "!": a message, with a hint on its last line.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import socket
import struct
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

HEADER = struct.Struct("=QQ")
BATCH_VALUES = 1 << 18
PIECE_BYTES = 1 << 16


class Refusal(Exception):
    """A message and a hint."""


class Channel:
    def __init__(self) -> None:
        self.socket = socket.socket(fileno=0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self.reader = self.socket.makefile("rb")

    def receive(self) -> tuple[str, bytes]:
        header = self.reader.read(HEADER.size)
        if len(header) < HEADER.size:
            sys.exit(0)
        kind, size = HEADER.unpack(header)
        return chr(kind), self.reader.read(size)

    def send(self, kind: str, payload: Any = b"") -> None:
        view = memoryview(payload)
        self.socket.sendall(HEADER.pack(ord(kind), view.nbytes))
        if view.nbytes:
            self.socket.sendall(view)


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Refusal(
            f"reading {purpose} needs {package}: {error}",
            f"pip install {package}, or pip install 'rowstow[formats]'",
        ) from None


def flattened(array: Any) -> tuple[Any, Any]:
    """The number of values in each row, or None if each row is one; and the values. No nulls."""
    import numpy as np
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if hasattr(array, "value_lengths") and not pa.types.is_map(array.type):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        inner, values = flattened(array.flatten())
        if inner is None:
            return lengths, values
        sums = np.concatenate([[0], np.cumsum(inner)])
        return np.diff(sums[np.cumsum(lengths)], prepend=0), values
    if pa.types.is_binary(array.type) or "_view" in str(array.type).partition("<")[0]:
        with contextlib.suppress(pa.ArrowInvalid):  # Hive and Impala store text as bytes
            array = array.cast(pa.large_string())
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return None, array.fill_null("")
    if array.null_count == 0 and not pa.types.is_floating(array.type):
        return None, array
    import pyarrow.compute as pc

    present = pc.invert(array.is_null(nan_is_null=True))  # pandas writes no id as NaN
    return present.to_numpy(zero_copy_only=False), array.filter(present)


def whole_if_possible(values: Any, name: str) -> Any:
    """Floats as integers. Others become text, which the library refuses with its row, or hashes."""
    import numpy as np
    import pyarrow as pa

    numbers = values.to_numpy()
    lossy = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if lossy.any():
        raise Refusal(
            f'column "{name}": {numbers[lossy][0]} is a {values.type}, and may have lost digits',
            "store ids as integers, with null for no id",
        )
    return values.cast(pa.int64()) if (numbers == np.floor(numbers)).all() else values


def send_column(channel: Channel, array: Any, name: str) -> None:
    import numpy as np
    import pyarrow as pa

    lengths, values = flattened(array)
    kind = values.type
    if pa.types.is_nested(kind):
        raise Refusal(
            f'column "{name}" holds {kind}, not ids', "give each feature a column of its own"
        )
    if pa.types.is_floating(kind):
        values = whole_if_possible(values, name)
    elif pa.types.is_decimal(kind):
        with contextlib.suppress(pa.ArrowInvalid):  # a fraction, or too large: it goes as text
            values = values.cast(pa.int64())
    elif pa.types.is_boolean(kind) or pa.types.is_null(kind):
        values = values.cast(pa.int64())
    elif "binary" in str(kind) and lengths is None:  # bytes never list several ids
        lengths = np.ones(len(values))

    channel.send("L", b"" if lengths is None else np.ascontiguousarray(lengths, np.int32))
    if pa.types.is_integer(values.type):
        unsigned = values.type == pa.uint64()
        numbers = values.to_numpy()
        channel.send("O")
        channel.send(
            "u" if unsigned else "i", numbers.astype("u8" if unsigned else "i8", copy=False)
        )
        return
    text = values.cast(pa.large_binary() if "binary" in str(kind) else pa.large_string())
    _, offsets, characters = text.buffers()
    channel.send("O", np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset))
    channel.send("t", characters or b"")


def rows_per_batch(file: Any, names: list[str]) -> int:
    """For about BATCH_VALUES values, even in the row group with the longest lists."""
    paths = [file.schema.column(i).path for i in range(len(file.schema))]
    prefixes = tuple(f"{name}." for name in names)
    leaves = [i for i, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    most = 1.0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        most = max(most, sum(group.column(i).num_values for i in leaves) / max(1, group.num_rows))
    return max(1, int(BATCH_VALUES / most))


def send_parquet(channel: Channel, path: bytes) -> None:
    parquet = require("pyarrow.parquet", "Parquet")
    import pyarrow as pa

    # Without a buffer's size it would load whole row groups, which may be the whole file.
    file = parquet.ParquetFile(
        pa.OSFile(path), buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    # pandas adds its row numbers, which an open range would take for ids.
    all_names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    channel.send("N", "".join(f"{name}\0" for name in all_names).encode())
    names = [all_names[int(position)] for position in channel.receive()[1].split()]
    rows = 0
    for batch in file.iter_batches(rows_per_batch(file, names), columns=names, use_threads=False):
        if batch.num_rows == 0:
            continue
        batch.validate(full=True)
        rows += batch.num_rows
        channel.send("R", struct.pack("=QQ", batch.num_rows, file.metadata.num_rows))
        for name in names:
            send_column(channel, batch.column(name), name)
    if rows != file.metadata.num_rows:
        raise ValueError(f"it has {rows} of the {file.metadata.num_rows} rows in its footer")
    file.close(force=True)


def chosen_worksheet(workbook: Any, name: str) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    listing = ", ".join(f'"{title}"' for title in sheets)
    if name:
        if name not in sheets:
            raise Refusal(f'has no worksheet "{name}"', f"its worksheets are {listing}")
        return sheets[name]
    used = [
        sheet
        for sheet in sheets.values()
        if sheet.sheet_state == "visible" and any(filled(row) for row in rows_of(sheet))
    ]
    if len(used) > 1:
        raise Refusal(
            f"has several worksheets: {listing}",
            'name one: --worksheet NAME for a trace, or "tables": {"file": "...", "worksheet": '
            '"NAME"} in a spec',
        )
    return (used or workbook.worksheets)[0]


def rows_of(sheet: Any) -> Iterator[Any]:
    if hasattr(sheet, "reset_dimensions"):
        sheet.reset_dimensions()  # some programs state too few rows
    yield from sheet.iter_rows(min_row=1, min_col=1)


def filled(row: Iterable[Any]) -> int:
    """The position of the last cell that holds something."""
    return max((cell.column for cell in row if cell.value is not None), default=0)


def cell_text(value: object, for_tables: bool) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, int | float) and abs(value) >= 1e15:
        return f"{value:.14e}"  # a spreadsheet keeps 15 digits
    if isinstance(value, float):
        text = f"{value:.15g}"
        # "1.125" could be read as thousands.
        return text + "0" if for_tables and text[-4:-3] == "." and "e" not in text else text
    return "" if value is None else str(value)


def shown_unit(cell: Any) -> str:
    """The unit that a format such as 0"M" adds. With a comma after the digits, it also divides."""
    found = re.fullmatch(
        r"[#0,.]*[#0](k|m|b|mm|mn|bn|mio|thousands?|[mb]illions?)",
        re.sub(r'_.|["\\ ]', "", cell.number_format.partition(";")[0]).rstrip("."),
        re.IGNORECASE,
    )
    return found[1] if found and cell.data_type == "n" and cell.value is not None else ""


def holds(file: IO[bytes], part: str, pattern: bytes) -> bool:
    """Whether the XML of the workbook's parts that start with `part` has a short pattern."""
    with file, zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if not name.startswith(part):
                continue
            with archive.open(name) as member:
                window = b""
                while piece := member.read(PIECE_BYTES):
                    window = window[-64:] + piece
                    if re.search(pattern, window):
                        return True
    return False


def worksheet_lines(source: bytes, name: str, for_tables: bool) -> Iterator[str]:
    """A line of CSV for each row, so that errors give the row's number."""
    openpyxl = require("openpyxl", "a workbook")

    def opened() -> IO[bytes]:
        return io.BytesIO(source) if for_tables else Path(os.fsdecode(source)).open("rb")

    # openpyxl shows merged cells only when it loads everything.
    whole = for_tables or holds(opened(), "xl/worksheets/", rb"[<:]mergeCell ")
    # XlsxWriter stores 0 as each formula's result, and asks for them to be calculated.
    uncalculated = holds(opened(), "xl/workbook.xml", rb'fullCalcOnLoad="(1|true)"')

    def load(data_only: bool) -> Any:
        return openpyxl.load_workbook(opened(), read_only=not whole, data_only=data_only)

    written = chosen_worksheet(load(data_only=False), name)
    width = height = 0
    has_formulas = False
    for number, row in enumerate(rows_of(written), 1):
        if cells := filled(row):
            width, height = max(width, cells), number
        has_formulas = has_formulas or any(cell.data_type == "f" for cell in row)
    computed = load(data_only=True)[written.title] if has_formulas else written
    # A value that is merged down a column holds for each of its rows.
    merged = {
        (row, area.min_col): computed.cell(area.min_row, area.min_col)
        for area in (computed.merged_cells.ranges if whole else ())
        for row in range(area.min_row + 1, min(area.max_row, height) + 1)
        if area.min_col == area.max_col
    }
    formulas = rows_of(written) if has_formulas else None
    for number, row in zip(range(1, height + 1), rows_of(computed), strict=False):
        for formula, cell in zip(next(formulas) if formulas else (), row, strict=False):
            no_result = cell.value is None or (uncalculated and cell.value == 0)
            if formula.data_type == "f" and no_result and cell.data_type == "n":
                raise Refusal(
                    f"cell {formula.coordinate} has a formula that was never calculated",
                    "open the workbook in a spreadsheet program, recalculate it, and save it",
                )
        shown = [merged.get((number, i), cell) for i, cell in enumerate(row[:width], 1)]
        texts = [
            cell_text(cell.value, for_tables) + (shown_unit(cell) if for_tables else "")
            for cell in shown
        ] + [""] * (width - len(shown))
        if texts[0].startswith("# ") and not any(texts[1:]) and width > 1:
            yield " ".join(texts[0].replace(",", " ").split()) + "\n"
        else:
            yield ",".join('"' + text.replace('"', '""') + '"' for text in texts) + "\n"


def send_worksheet(channel: Channel, request: bytes, for_tables: bool) -> None:
    name, _, source = request.partition(b"\0")
    piece = bytearray()
    for line in worksheet_lines(source, os.fsdecode(name), for_tables):
        piece += line.encode()
        if len(piece) >= PIECE_BYTES:
            channel.send("T", piece)
            piece = bytearray()
    channel.send("T", piece)


def answer(channel: Channel, kind: str, request: bytes) -> None:
    try:
        if kind == "P":
            send_parquet(channel, request)
        else:
            send_worksheet(channel, request, for_tables=kind == "S")
    except (Refusal, ConnectionError, MemoryError):
        raise
    except Exception as error:  # on damage, both libraries raise errors of every kind
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise Refusal(
            f"is damaged, cut short, or not {'Parquet' if kind == 'P' else 'a workbook'}: {cause}",
            "copy or save the file again",
        ) from None
    channel.send(".")


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy starts faster
    warnings.simplefilter("ignore")
    channel = Channel()
    with contextlib.suppress(ConnectionError):
        while True:
            try:
                answer(channel, *channel.receive())
            except Refusal as refusal:
                message, hint = refusal.args
                channel.send("!", f"{message}\n{' '.join(hint.split())}".encode(errors="replace"))


if __name__ == "__main__":
    main()
