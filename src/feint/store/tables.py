"""Data frames as Arrow streams, which keep their dtypes and index."""

from typing import TYPE_CHECKING, Any

import numpy as np

from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def pack(frame: "pd.DataFrame") -> dict[str, Any]:
    import pyarrow as pa

    try:
        table = pa.Table.from_pandas(frame.set_axis(list(map(str, range(frame.shape[1]))), axis=1))
        names = pa.Table.from_pandas(frame.columns.to_frame()[[]], preserve_index=True)
    except pa.ArrowException as error:
        raise InputError(
            f"The frame cannot be stored: {error} Give each column values of one type."
        ) from error
    streams = []
    for part in (table, names):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, part.schema) as writer:
            writer.write_table(part)
        streams.append(np.frombuffer(sink.getvalue(), np.uint8))
    objects = [place for place, kind in enumerate(frame.dtypes) if kind == np.dtype(object)]
    return {"rows": streams[0], "names": streams[1], "objects": objects}


def unpack(packed: dict[str, Any]) -> "pd.DataFrame":
    import pyarrow as pa

    tables = [pa.ipc.open_stream(packed[name].tobytes()).read_all() for name in ("rows", "names")]
    for table in tables:
        table.validate(full=True)
    frame, names = (table.to_pandas(integer_object_nulls=True) for table in tables)
    frame = frame.astype(dict.fromkeys(map(str, packed["objects"]), object))
    return frame.set_axis(names.index, axis=1)
