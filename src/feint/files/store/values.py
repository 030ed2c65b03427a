"""Arrays, frames and sparse matrices as JSON objects that refer to tensors."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from feint.core.arrays import as_tensor, is_sparse
from feint.errors import InputError
from feint.threats.tabular.frames import is_frame, places_of

if TYPE_CHECKING:
    import pandas as pd

_TENSOR_TYPES = [np.dtype(code) for code in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "?")]


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """What stands for a value that JSON lacks. Its numbers are added to `tensors`."""
    if isinstance(value, np.generic):
        return value.item()
    if is_frame(value):
        return {"$frame": _pack_frame(value)}
    if hasattr(value, "to_frame"):
        return {"$series": value.to_frame(0), "name": value.name}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"$objects": value.tolist()}
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return {"$text": value.tolist()}
    if is_sparse(value):
        return {"$sparse": _pack_sparse(value)}
    key = str(len(tensors))
    tensors[key] = as_tensor(value).cpu()
    return {"$tensor" if isinstance(value, Tensor) else "$array": key}


def decode(value: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"$text": text}:
            return np.array(text, dtype=str)
        case {"$objects": items}:
            return np.array(items, dtype=object)
        case {"$series": frame, "name": name}:
            return frame[0].rename(name)
        case {"$frame": packed}:
            return _unpack_frame(packed)
        case {"$sparse": packed}:
            return _unpack_sparse(packed)
        case {"$tensor": key}:
            return tensors[key]
        case {"$array": key}:
            return tensors[key].numpy()
    return value


def _pack_sparse(matrix: Any) -> dict[str, Any]:
    from scipy import sparse

    rows = matrix.tocsr()
    parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    return parts | {"shape": list(rows.shape), "is_array": isinstance(rows, sparse.sparray)}


def _unpack_sparse(packed: dict[str, Any]) -> Any:
    from scipy import sparse

    kind = sparse.csr_array if packed["is_array"] else sparse.csr_matrix
    matrix = kind((packed["data"], packed["indices"], packed["indptr"]), tuple(packed["shape"]))
    # SciPy's own code trusts the indices, and a damaged one would crash it.
    matrix.check_format(full_check=True)
    return matrix


def _pack_frame(frame: "pd.DataFrame") -> dict[str, Any]:
    """As Arrow streams, which keep its dtypes and index, and an array for each type of number."""
    names, kinds = frame.columns, frame.dtypes.tolist()
    frame = frame.set_axis(list(map(str, range(len(names)))), axis=1)
    # Arrow spends most of its time on each column. It keeps the first, which carries the index.
    groups = [
        [str(place + 1) for place in places]
        for kind, places in places_of(kinds[1:]).items()
        if isinstance(kind, np.dtype) and kind in _TENSOR_TYPES
    ]
    # Arrow holds one type in a column, and names are often some text and some numbers.
    mixed = names.inferred_type == "mixed-integer"
    return {
        "rows": _stream(frame.drop(columns=[place for group in groups for place in group])),
        "numbers": [{"places": group, "values": frame[group].to_numpy()} for group in groups],
        "names": names.tolist() if mixed else _stream(names.to_frame().iloc[:, :0]),
        "objects": [place for place, kind in enumerate(kinds) if kind == np.dtype(object)],
    }


def _unpack_frame(packed: dict[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    frame = _frame(packed["rows"]).astype(dict.fromkeys(map(str, packed["objects"]), object))
    if groups := packed.get("numbers"):
        parts = [pd.DataFrame(group["values"], frame.index, group["places"]) for group in groups]
        frame = pd.concat([frame, *parts], axis=1)
        frame = frame[sorted(frame.columns, key=int)]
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
