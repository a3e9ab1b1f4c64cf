"""Input as users have it gives the clean array's result, or a message that names the cause."""

import datetime
import inspect
import pickle
from decimal import Decimal
from fractions import Fraction
from functools import partial

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.compat import torch as drop_ins
from nearfar.frameworks.adoption import adopt
from nearfar.testing import OPERATORS

NAN = np.nan
CLEAN = np.array([[0.0, 1.0], [3.0, 5.0], [6.0, 9.0]])
DAY = datetime.date(2020, 1, 1)
ON_ARRAYS = [operator for operator in OPERATORS.values() if "numpy" in operator.frameworks]
FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


def objects(*items):
    return np.fromiter(items, object)


def same(actual, expected):
    actual, expected = (one if isinstance(one, tuple) else (one,) for one in (actual, expected))
    for one, other in zip(actual, expected, strict=True):
        assert type(one) is np.ndarray
        np.testing.assert_array_equal(one, other, strict=True)


def arrow(values, type_name, *arguments):
    pyarrow = pytest.importorskip("pyarrow")
    return pd.Series(values, dtype=pd.ArrowDtype(getattr(pyarrow, type_name)(*arguments)))


COLUMNS = {
    "nullable integers": (lambda: pd.Series([1, 2], dtype="Int16"), np.int16([1, 2])),
    "missing integer": (lambda: pd.Series([1, None], dtype="Int16"), np.float32([1, NAN])),
    "missing wide integer": (lambda: pd.Series([2**40 + 1, None], dtype="Int64"), np.array([2**40 + 1, NAN])),
    "missing float": (lambda: pd.Series([0.5, None], dtype="Float32"), np.float32([0.5, NAN])),
    "nullable booleans": (lambda: pd.Series([True, False], dtype="boolean"), np.array([True, False])),
    "missing boolean": (lambda: pd.Series([True, None], dtype="boolean"), np.float32([1, NAN])),
    "objects": (lambda: pd.Series([Decimal("0.1"), pd.NA]), np.array([0.1, NAN])),
    "arrow floats": (lambda: arrow([0.5, 2], "float32"), np.float32([0.5, 2])),
    "arrow missing": (lambda: arrow([200, None], "uint8"), np.float32([200, NAN])),
    "arrow boolean": (lambda: arrow([True, None], "bool_"), np.float32([1, NAN])),
    "arrow decimals": (lambda: arrow([Decimal("0.1"), None], "decimal128", 5, 2), np.array([0.1, NAN])),
    "polars missing": (lambda: pl.Series([1, None], dtype=pl.Int8), np.float32([1, NAN])),
    "polars boolean": (lambda: pl.Series([True, None]), np.float32([1, NAN])),
    "polars decimals": (lambda: pl.Series([Decimal("0.1"), None]), np.array([0.1, NAN])),
    "polars 128 bits": (lambda: pl.Series([2**100, 1], dtype=pl.Int128), np.array([2.0**100, 1])),
}


@pytest.mark.parametrize(("make", "clean"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_keeps_its_numbers_alone_and_beside_another_type(make, clean):
    column = make()
    same(adopt(column, "x"), clean)
    frame = (pd if isinstance(column, pd.Series) else pl).DataFrame({"a": column, "b": [True, False]})
    same(adopt(frame, "x"), np.column_stack([clean, [True, False]]))


@FRAMES
def test_columns_are_promoted_as_arrays_are(frame):
    narrow = {"a": np.uint8([200, 1]), "b": np.int8([-1, 2]), "c": np.float32([0.5, 3])}
    same(adopt(frame(narrow), "x"), np.float32([[200, -1, 0.5], [1, 2, 3]]))
    same(adopt(frame(narrow | {"a": [2**24 + 1, 0]}), "x"), np.array([[2**24 + 1, -1, 0.5], [0, 2, 3]]))


def test_a_frame_of_one_block_is_not_copied():
    frame = pd.DataFrame(CLEAN)
    assert np.shares_memory(adopt(frame, "x"), frame.to_numpy())


NOT_NUMBERS = {
    "text": (lambda: pd.Series(["1", "2"]), "the text '1'"),
    "text among numbers": (lambda: pd.Series([1.0, "n/a"]), "the text 'n/a'"),
    "categories": (lambda: pd.Series([1, 2], dtype="category"), "dtype category"),
    "dates": (lambda: pd.Series(pd.to_datetime([DAY, DAY])), "dtype datetime64"),
    "zoned dates": (lambda: pd.Series(pd.to_datetime([DAY, DAY], utc=True)), "dtype datetime64"),
    "durations": (lambda: pd.Series(pd.to_timedelta([1, 2])), "dtype timedelta64"),
    "date objects": (lambda: pd.Series([DAY, DAY]), "the date"),
    "arrow dates": (lambda: arrow([DAY, DAY], "date32"), "dtype date32"),
    "arrow categories": (lambda: arrow([1, 2], "dictionary", "int8", "int64"), "dtype dictionary"),
    "polars text": (lambda: pl.Series(["1", "2"]), "dtype String"),
    "polars categories": (lambda: pl.Series(["1", "2"], dtype=pl.Categorical), "dtype Categorical"),
    "polars dates": (lambda: pl.Series([DAY, DAY]), "dtype Date"),
    "polars lists of dates": (lambda: pl.Series([[DAY], [DAY]]), "dtype List"),
}


@pytest.mark.parametrize(("make", "cause"), NOT_NUMBERS.values(), ids=NOT_NUMBERS)
def test_a_column_that_is_not_numbers_is_named(make, cause):
    column = make()
    with pytest.raises(TypeError, match=f"^x must hold real numbers, got {cause}"):
        nf.vector_norm(column)
    with pytest.raises(TypeError, match=f"^column 'b' of queries must hold real numbers, got {cause}"):
        nf.knn((pd if isinstance(column, pd.Series) else pl).DataFrame({"a": [1.0, 2.0], "b": column}), k=1)


ROWS = {
    "matrix": lambda: CLEAN.view(np.matrix),
    "objects": lambda: CLEAN.astype(object),
    "exact numbers": lambda: [[Decimal(0), Fraction(1)], [3, np.float32(5)], [6.0, 9]],
    "array of rows": lambda: objects(*CLEAN),
    "list of series": lambda: [pd.Series(row, ["a", "b"], "Float64") for row in CLEAN],
    "pandas embeddings": lambda: pd.Series(list(CLEAN), index=[7, 8, 9]),
    "arrow embeddings": lambda: arrow(CLEAN.tolist(), "list_", pytest.importorskip("pyarrow").float64()),
    "polars lists": lambda: pl.Series(CLEAN.tolist()),
    "polars arrays": lambda: pl.Series(CLEAN),
}


@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_rows_in_any_container_give_the_clean_result(make):
    same(nf.paired(make(), CLEAN[::-1]), nf.paired(CLEAN, CLEAN[::-1]))
    same(nf.paired(make(), pd.DataFrame(CLEAN)), np.zeros(3))
    assert nf.schema(nf.pdist).infer(make()) == (nf.Spec((3,), np.float64),)


def test_objects_may_be_missing_huge_or_complex():
    same(nf.vector_norm([[3, None], [3 * 2**100, 4 * 2**100]], axis=1), np.array([NAN, 5 * 2.0**100]))
    same(nf.vector_norm(objects(3j, 4)), np.array(5.0))
    same(nf.vector_norm([3j, Decimal(4)]), np.array(5.0))
    with pytest.raises(ValueError, match="x must hold numbers that fit float64"):
        nf.vector_norm([10**400])


@pytest.mark.parametrize(
    "ragged", [[[1, 2], [3, 4], [5]], objects([1, 2], [3, 4], [5]), pl.Series([[1, 2], [3, 4], [5]])], ids=type
)
def test_a_ragged_row_is_named(ragged):
    with pytest.raises(ValueError, match=r"x must be a rectangular.*row 0 has length 2, and row 2 has length 1"):
        nf.pdist(ragged)


@FRAMES
def test_a_column_of_vectors_in_a_frame_is_named(frame):
    with pytest.raises(TypeError, match=r"column 'b' of x must hold one number in each row.*pass that column alone"):
        nf.pdist(frame({"a": [1.0, 2.0], "b": [[1.0, 2.0], [3.0, 4.0]]}))


def as_frame(frame, values, labels):
    return frame(dict(zip(labels, values.T, strict=True)))


def arguments_of(operator):
    """Small matrices by the names of their arguments, and the keywords that the operator cannot do without."""
    sample = operator.samples()[0]
    return dict.fromkeys(list(inspect.signature(operator.function).parameters)[: len(sample.shapes)], CLEAN), sample


@FRAMES
@pytest.mark.parametrize("operator", ON_ARRAYS, ids=lambda operator: operator.name)
def test_every_operator_takes_frames_whose_columns_agree(operator, frame):
    arrays, sample = arguments_of(operator)
    given = [as_frame(frame, CLEAN + place, "ab") for place in range(len(arrays))]
    with nf.engine("portable"):
        same(*(operator.function(*inputs, **sample.keywords) for inputs in (given, map(np.asarray, given))))
    if len(arrays) == 2:
        for labels, remedy in (("ba", "put them in one order"), ("cb", "give them the same names")):
            with pytest.raises(ValueError, match=f"same labels.*'a' and '{labels[0]}' at position 0: {remedy}"):
                operator.function(given[0], as_frame(pd.DataFrame, CLEAN, labels), **sample.keywords)


@FRAMES
def test_an_index_remembers_its_columns(frame):
    made = nf.Index(as_frame(frame, CLEAN, "ab"))
    for index in (made, pickle.loads(pickle.dumps(made))):
        same(index.knn(as_frame(frame, CLEAN, "ab"), k=2), index.knn(CLEAN, k=2))
        with pytest.raises(ValueError, match="queries and corpus must have the same labels"):
            index.radius(as_frame(frame, CLEAN, "ba"), r=1)


def test_the_labels_of_a_series_are_those_of_its_coordinates():
    frame = pd.DataFrame(CLEAN, columns=["a", "b"])
    same(nf.paired(frame, frame.iloc[0]), np.array([0.0, 5.0, 10.0]))
    for x, y in ((frame, frame.iloc[0, ::-1]), (frame["a"], frame["b"][::-1])):
        with pytest.raises(ValueError, match="x and y must have the same labels"):
            nf.paired(x, y)
    with pytest.raises(ValueError, match=r"x\[0\] and x\[1\] must have the same labels"):
        nf.pdist([frame.iloc[0], frame.iloc[1, ::-1]])


@pytest.mark.parametrize("name", ["w", "V", "VI"])
def test_a_labelled_parameter_must_agree_with_the_columns(name):
    frame = pd.DataFrame(CLEAN**2, columns=["a", "b"])
    metric, value = {"w": (None, frame.std()), "V": ("seuclidean", frame.var()), "VI": ("mahalanobis", frame.cov())}[
        name
    ]
    calls = [
        partial(nf.pdist, frame),
        partial(nf.cdist, CLEAN, frame),
        partial(nf.paired, frame, CLEAN),
        partial(nf.knn, frame, frame, k=1),
        partial(nf.chamfer, frame, frame),
        partial(nf.logsumexp, frame, frame, scale=-1),
        partial(nf.Index, frame),
    ]
    with nf.engine("portable"):
        same(nf.pdist(frame, metric, **{name: value}), nf.pdist(CLEAN**2, metric, **{name: value.to_numpy()}))
    for call in calls:
        with pytest.raises(ValueError, match=f"{name} and the features must have the same labels"):
            call(metric=metric, **{name: value[["b", "a"]]})


def test_arrow_tables_must_agree_too():
    table = pytest.importorskip("pyarrow").table({"a": CLEAN[:, 0], "b": CLEAN[:, 1]})
    same(nf.paired(table, table), np.zeros(3))
    with pytest.raises(ValueError, match="put them in one order"):
        nf.paired(table, table.select(["b", "a"]))


def test_columns_without_names_go_by_position():
    named, numbered = pd.DataFrame(CLEAN, columns=["a", "b"]), pd.DataFrame(CLEAN)
    for x, y in ((named, numbered), (pl.DataFrame(CLEAN), named), (numbered, pl.DataFrame(CLEAN))):
        same(nf.paired(x, y), np.zeros(3))
    for reordered in (numbered[[1, 0]], pl.DataFrame(CLEAN).select("column_1", "column_0")):
        with pytest.raises(ValueError, match="put them in one order"):
            nf.paired(numbered, reordered)


MASKED = np.ma.masked_greater(CLEAN, 8)
NOT_DENSE = {
    "masked": (lambda: MASKED, "masked"),
    "masked rows": (lambda: [CLEAN[0], *MASKED[1:]], "masked"),
    "nested masked rows": (lambda: [tuple(MASKED)], "masked"),
    "masked entries": (lambda: [list(row) for row in MASKED], "masked"),
    "array of masked rows": (lambda: objects(*MASKED), "masked"),
    "scipy array": (lambda: scipy.sparse.csr_array(CLEAN), "sparse"),
    "scipy matrix": (lambda: scipy.sparse.dok_matrix(CLEAN), "sparse"),
    "scipy rows": (lambda: list(scipy.sparse.csr_matrix(CLEAN)), "sparse"),
    "pandas frame": (lambda: pd.DataFrame(CLEAN).astype({1: pd.SparseDtype(float, 0)}), "sparse"),
    "pandas array": (lambda: pd.arrays.SparseArray([0, 1]), "sparse"),
    "pydata": (lambda: pytest.importorskip("sparse").COO([[0], [1]], [1.0], (3, 2), sorted=True), "sparse"),
}


@pytest.mark.parametrize(("make", "cause"), NOT_DENSE.values(), ids=NOT_DENSE)
def test_sparse_and_masked_arrays_are_refused_in_every_argument(make, cause):
    bad, batch, column = make(), CLEAN[None], np.ones((3, 1))
    calls = [
        ("corpus", nf.Index),
        ("queries", lambda queries: nf.Index(CLEAN).knn(queries, k=1)),
        ("query_lengths", lambda lengths: nf.knn(batch, batch, k=1, query_lengths=lengths)),
        ("corpus_lengths", lambda lengths: nf.radius(batch, batch, r=1, corpus_lengths=lengths)),
        ("y_lengths", lambda lengths: nf.chamfer(*torch.ones(2, 1, 3, 2), y_lengths=lengths)),
        ("grad", lambda grad: caffe2.dot_product_gradient(CLEAN, CLEAN, grad)),
        ("x_norm", lambda norm: paddle.cos_sim_grad(CLEAN, CLEAN, column, norm, column, column)),
        ("w", lambda w: nf.pdist(CLEAN, w=w)),
        ("VI", lambda VI: nf.Index(CLEAN, "mahalanobis", VI=VI)),
        ("bias", lambda bias: nf.logsumexp(CLEAN, CLEAN, None, scale=1, bias=bias)),
        ("x", nf.schema(nf.pdist).infer),
    ]
    for name, call in calls:
        with pytest.raises(TypeError, match=f"{name} must be .*{cause}"):
            call(bad)
    for operator in ON_ARRAYS:
        arrays, sample = arguments_of(operator)
        for name in arrays:
            with pytest.raises(TypeError, match=f"{name} must be .*{cause}"):
                operator.function(*(arrays | {name: bad}).values(), **sample.keywords)


def test_a_masked_scalar_is_not_read_as_its_hidden_value():
    with pytest.raises(TypeError, match="scale must be a plain array, got a masked one"):
        nf.logsumexp(CLEAN, CLEAN, None, scale=np.ma.array(1.0, mask=True))
    with pytest.raises(TypeError, match="r must be one real number, got masked"):
        nf.radius(CLEAN, r=np.ma.masked)
    with pytest.raises(TypeError, match="k must be an integer, got masked"):
        nf.knn(CLEAN, k=np.ma.array(1, mask=True))


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor_is_refused():
    plain = torch.ones(3, 2)
    for function in (nf.cdist, nf.paired, drop_ins.cdist, drop_ins.cosine_similarity):
        with pytest.raises((TypeError, NotImplementedError), match="got a masked one"):
            function(plain, torch.masked.masked_tensor(plain, plain > 0))


@pytest.mark.parametrize("engine", ["cpu", "portable"])
def test_bfloat16_arrays_are_read_returned_and_indexed(engine):
    x = CLEAN.astype(ml_dtypes.bfloat16)
    with nf.engine(engine):
        same(nf.pdist(x), np.float32([5, 10, 5]))
        for dtype in (ml_dtypes.bfloat16, x.dtype, "bfloat16"):
            same(nf.pdist(x, dtype=dtype), np.array([5, 10, 5], x.dtype))
        same(pickle.loads(pickle.dumps(nf.Index(x))).knn(x[2:], k=2), (np.float32([[0, 5]]), np.array([[2, 1]])))
        same(caffe2.dot_product_gradient(x, -x, x[:, 0]), (-x * x[:, :1], x * x[:, :1]))
    assert nf.schema(nf.pdist).infer(x, dtype=x.dtype) == (nf.Spec((3,), x.dtype),)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "int4"])
def test_types_narrower_than_a_kernel_reads_are_refused(name):
    for x in (np.ones((2, 2), getattr(ml_dtypes, name)), torch.empty(2, 2, dtype=getattr(torch, name))):
        with pytest.raises(TypeError, match=f"x has dtype {name}, which is not supported: convert it to float32"):
            nf.paired(x, x)
