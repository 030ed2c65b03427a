import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from feint import InputError
from feint.core import memmaps
from feint.files.data import limits, npz, open_data

X = np.random.default_rng(0).integers(0, 256, (30, 5, 6, 3), np.uint8)
Y = np.arange(30) // 10
FIRST = X.transpose(0, 3, 1, 2)


@pytest.fixture
def read(tmp_path):
    def read(arrays, packing=zipfile.ZIP_STORED, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npz"
        with zipfile.ZipFile(path, "w", packing) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w") as file:
                    file.write(array) if isinstance(array, bytes) else np.save(file, array)
        return open_data(path, **options)

    return read


@pytest.mark.parametrize("packing", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("x", [X, FIRST.copy(), np.asfortranarray(X), X.astype(">f4")])
@pytest.mark.parametrize("limit", [None, 7])
def test_arrays_stream_through_small_chunks(read, monkeypatch, packing, x, limit):
    monkeypatch.setattr(memmaps, "IN_MEMORY_BYTES", 400)
    monkeypatch.setattr(npz, "_CHUNK_BYTES", 400)
    data = read({"x_train": X[:2], "x_test": x, "y_test": Y}, packing, limit=limit)
    assert isinstance(data.x, np.memmap) and data.x.dtype == np.uint8
    assert np.array_equal(data.x, FIRST[data.rows]) and (data.y == Y[data.rows]).all()
    assert (len(data), data.total, data.kind) == (limit or 30, 30, "images")


def test_memory_follows_the_rows_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_CHUNK_BYTES", 2**18)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((2000, 100, 100), np.uint8), y=[0] * 2000)
    tracemalloc.start()
    data = open_data(tmp_path / "a.npz", limit=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.x.shape == (10, 1, 100, 100) and peak < 3e6


def test_arrays_take_the_models_shape(read):
    unit = (X / 255).astype(np.float32)
    for x, model, expected in (
        (X, {"shape": (5, 6, 3), "channel_axis": -1}, X),
        (X[..., 0], {"shape": (3, 5, 6)}, FIRST[:, [0, 0, 0]]),
        (X.astype(np.int64), {}, FIRST),
        (unit, {"shape": (3, 5, 6)}, unit.transpose(0, 3, 1, 2)),
        (X, {"flat": True}, X.reshape(30, -1)),
        (FIRST, {"flat": True}, FIRST.reshape(30, -1)),
        (X * 1.0, {"flat": True}, X.reshape(30, -1) * 1.0),
        (X[..., 0].reshape(30, -1), {"shape": (1, 5, 6)}, FIRST[:, :1]),
        (X[..., 0] * 1.0, {"shape": (None, 6)}, X[..., 0] * 1.0),
        (X / 16, {"channel_axis": -1}, X / 16),
    ):
        found = read({"x": x, "y": Y}, **model).x
        assert found.dtype == expected.dtype and np.array_equal(found, expected)
    floats, whole = (read({"x": x, "y": Y}, shape=(1, 8, 8)).x for x in (unit, X))
    assert floats.shape == (30, 1, 8, 8) and np.abs(floats * 255 - whole).max() < 1.6


def test_an_estimators_matrix_is_its_own_reference(read):
    matrix = X[:, 0, 0] * 1.5
    data = read({"x": matrix, "y": Y}, flat=True, limit=5)
    assert np.array_equal(data.reference, matrix) and np.array_equal(data.x, matrix[data.rows])
    assert list(read({"x": matrix, "y": Y}, flat=True, columns=["a", "b", "c"]).x) == list("abc")


def test_labels_in_any_form(read, tmp_path):
    for y in (Y[:, None], np.eye(3)[Y], Y * 1.0, Y.astype("S"), np.array(list("abc"))[Y]):
        assert read({"X": X, "Y": y}).y.tolist() == Y.tolist()
    assert read({"arr_0": X}, labelled=False).y is None
    np.save(tmp_path / "X_test.npy", X)
    with pytest.raises(InputError, match=r"y_test.npy does not exist.*labelled=False"):
        open_data(tmp_path / "X_test.npy")
    np.save(tmp_path / "y_test.npy", Y)
    assert (open_data(tmp_path / "X_test.npy").y == Y).all()


def header_only(shape):
    file = io.BytesIO()
    about = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, about)
    return file.getvalue()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "pickle"),
        ({"x": X, "y": Y.astype(object)}, "pickle"),
        ({"a": X, "b": Y}, "x_test and y_test, but has 'a', 'b'"),
        ({"x": X}, "labelled=False"),
        ({"x": X, "y": Y[1:]}, "30 samples"),
        ({"x": X, "y": Y + 0.5}, "not a whole number"),
        ({"x": X, "y": np.ones((30, 3))}, "not one-hot"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": X[:, 0, 0], "y": Y}, r"shaped \(3,\), but the model takes"),
        ({"x": header_only((30, 9999)), "y": Y}, "too short"),
        ({"x": header_only((10**9, 10**6)), "y": Y}, "limit"),
        ({"x": b"not an array", "y": Y}, "cannot be read"),
    ],
)
def test_bad_arrays_are_named(read, arrays, message):
    with pytest.raises(InputError, match=message):
        read(arrays, shape=(3, 5, 6))


def test_a_decompression_bomb_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "PACKED_BYTES", 10**6)
    with pytest.raises(InputError, match="unpacks from"):
        read({"x": np.zeros((30, 10**4)), "y": Y}, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("largest", "flat", "dtype"), [(2**24, False, "f4"), (2**24 + 1, False, "f8"), (9, True, "f8")]
)
def test_whole_numbers_become_floats_that_hold_them(read, largest, flat, dtype):
    x = np.array([[-largest, 0], [1, 2]])
    data = read({"x": x, "y": Y[:2]}, flat=flat)
    assert data.x.dtype == dtype and np.array_equal(data.x, x)


def test_labels_in_a_named_file_beside_the_samples(tmp_path):
    np.save(tmp_path / "digits.npy", X)
    np.save(tmp_path / "truth.npy", Y)
    data = open_data(tmp_path / "digits.npy", label="truth.npy")
    assert np.array_equal(data.y, Y) and not data.findings
