"""Data frames as Arrow streams, which keep their dtypes and index."""

from typing import TYPE_CHECKING, Any

import numpy as np

from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def pack(frame: "pd.DataFrame") -> dict[str, Any]:
    names = frame.columns
    # Arrow holds one type in a column, and names are often some text and some numbers.
    mixed = names.inferred_type == "mixed-integer"
    return {
        "rows": _stream(frame.set_axis(list(map(str, range(len(names)))), axis=1)),
        "names": names.tolist() if mixed else _stream(names.to_frame().iloc[:, :0]),
        "objects": [at for at, kind in enumerate(frame.dtypes) if kind == np.dtype(object)],
    }


def unpack(packed: dict[str, Any]) -> "pd.DataFrame":
    frame = _frame(packed["rows"]).astype(dict.fromkeys(map(str, packed["objects"]), object))
    names = packed["names"]
    return frame.set_axis(names if isinstance(names, list) else _frame(names).index, axis=1)


def _stream(frame: "pd.DataFrame") -> np.ndarray:
    import pyarrow as pa

    try:
        table = pa.Table.from_pandas(frame, preserve_index=True if frame.empty else None)
    except pa.ArrowException as error:
        raise InputError(
            f"The frame cannot be stored: {error}. Give each column values of one type."
        ) from error
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _frame(stream: np.ndarray) -> "pd.DataFrame":
    import pyarrow as pa

    table = pa.ipc.open_stream(stream.tobytes()).read_all()
    table.validate(full=True)
    return table.to_pandas(integer_object_nulls=True)
