import numpy as np
import pandas as pd
import pytest

from lstmdoctor.errors import InputError
from lstmdoctor.load.data import read_data
from lstmdoctor.load.records import Expects, Scaler
from lstmdoctor.options import Options

DAYS = pd.date_range("2024-01-01", periods=40)
OPEN, CLOSE = (100 + 10 * np.random.default_rng(0).normal(size=(2, 40))).round(2)
FRAME = pd.DataFrame({"Date": DAYS, "Open": OPEN, "Close": CLOSE})
SERIES = FRAME[["Date", "Close"]]


@pytest.fixture
def read(tmp_path):
    def write_and_read(frame, expects=Expects(features=1, outputs=1), window=5, **options):  # noqa: B008
        frame.to_csv(tmp_path / "table.csv", index=False)
        return read_data(tmp_path / "table.csv", Options(window=window, **options), expects)

    return write_and_read


def check(data, inputs, target):
    """Against the loop that people write."""
    rows = np.column_stack(inputs)
    np.testing.assert_allclose(data.x, [rows[i : i + 5] for i in range(len(rows) - 5)], atol=1e-5)
    np.testing.assert_allclose(data.y, target[5:], atol=1e-5)
    assert not data.padded


def test_a_window_predicts_the_next_row(read):
    data = read(SERIES)
    check(data, [CLOSE], CLOSE)
    assert data.scaling == "raw" and "--scale" in data.notes[-2] and data.feature_names == ("Close",)
    assert np.shares_memory(data.x[0], data.x[1])


def test_tables_and_series_in_memory():
    for source in (SERIES, SERIES.set_index("Date")["Close"].iloc[::-1], CLOSE, CLOSE[:, None]):
        check(read_data(source, Options(window=5)), [CLOSE], CLOSE)


def test_the_models_size_picks_the_columns(read):
    numbered = FRAME.reset_index()
    check(read(numbered, target="close"), [CLOSE], CLOSE)
    check(read(numbered, Expects(features=2), target="Close"), [OPEN, CLOSE], CLOSE)
    check(read(numbered, Expects(features=2, outputs=2)), [OPEN, CLOSE], np.column_stack([OPEN, CLOSE]))
    check(read(numbered, Expects(), columns=("CLOSE", "open"), target="Open"), [CLOSE, OPEN], OPEN)


def test_a_wider_head_predicts_further_ahead(read):
    data = read(SERIES, Expects(features=1, outputs=3))
    np.testing.assert_allclose(data.y, [CLOSE[i + 5 : i + 8] for i in range(33)], rtol=1e-6)
    assert len(data) == 33


@pytest.mark.parametrize("labels", [["run", "sit", "walk", "Walk "], [0, 1, 2, 2]])
def test_a_class_is_that_of_the_windows_last_row(read, labels):
    data = read(FRAME.assign(label=labels * 10), Expects(features=2, outputs=3), scale="minmax")
    assert data.y.tolist() == ([0, 1, 2, 2] * 10)[4:] and data.x.shape == (36, 5, 2)


def test_no_target(read):
    data = read(FRAME, Expects(features=2), target="none")
    assert data.y is None and len(data) == 36


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%b %d, %Y"])
@pytest.mark.parametrize(
    "order", [slice(None), slice(None, None, -1), np.random.default_rng(0).permutation(40)]
)
def test_rows_are_put_in_time_order(read, form, order):
    data = read(SERIES.assign(Date=DAYS.strftime(form)).iloc[order])
    check(data, [CLOSE], CLOSE)
    assert any("oldest first" in note for note in data.notes) == (np.arange(40)[order][0] > 0)


@pytest.mark.parametrize("form", ["%d/%m/%y", "%b-%y"])
def test_dates_without_a_century_keep_their_order(read, form):
    frame = SERIES.assign(Date=pd.date_range("1967-01-01", periods=40, freq="MS").strftime(form))
    check(read(frame), [CLOSE], CLOSE)
    check(read(frame.iloc[::-1]), [CLOSE], CLOSE)
    with pytest.raises(InputError, match="sort them"):
        read(frame.sample(frac=1, random_state=0))


def test_dates_may_repeat_beside_a_clock(read):
    hours = pd.date_range("2024-01-01", periods=40, freq="6h")
    check(read(SERIES.assign(Date=hours.date, Time=hours.time)), [CLOSE], CLOSE)


def test_incomplete_rows_at_the_ends_are_left_out(read):
    data = read(FRAME.assign(Open=FRAME["Open"].shift(2)), Expects(features=2), target="Close")
    check(data, [OPEN[:-2], CLOSE[2:]], CLOSE[2:])
    assert any("2 of 40" in note for note in data.notes)


def test_scaling_fitted_on_the_table(read):
    standard, minmax = (CLOSE - CLOSE.mean()) / CLOSE.std(), (CLOSE - CLOSE.min()) / np.ptp(CLOSE)
    for scale, expected in (("standard", standard), ("minmax", minmax)):
        data = read(SERIES, scale=scale)
        check(data, [expected], expected)
        assert data.scaling == "fitted" and "--scale-from" in data.notes[-2]


def test_scaling_from_the_training_table(read, tmp_path):
    (tmp_path / "train.csv").write_text("close;other\n50;1\n;2\n250;3\n")
    data = read(SERIES, scale="minmax", scale_from=tmp_path / "train.csv")
    check(data, [(CLOSE - 50) / 200], (CLOSE - 50) / 200)
    assert data.scaling == "known"


def test_the_checkpoints_scalers_name_the_columns_and_scale_them(read):
    inputs = Scaler(np.array([90.0, 80]), np.array([10.0, 20]), ("close", "open"))
    data = read(
        FRAME.assign(Volume=7),
        Expects(scaler=inputs, target_scaler=Scaler(np.ones(1), np.full(1, 2), ("Open",))),
    )
    check(data, [(CLOSE - 90) / 10, (OPEN - 80) / 20], (OPEN - 1) / 2)
    assert data.scaling == "known"


def test_scaled_values_are_not_scaled_twice(read):
    expects, done = (
        Expects(features=1, scaler=Scaler(np.array([50.0]), np.array([100.0]))),
        (CLOSE - 50) / 100,
    )
    check(read(SERIES, expects), [done], done)
    check(read(SERIES.assign(Close=done), expects), [done], done)


def with_cell(column, value):
    frame = SERIES.astype(object)
    frame.loc[10, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (SERIES, {"window": None}, "needs --window"),
        (SERIES, {"window": 40}, "40 rows, too few"),
        (FRAME, {}, "--columns; the table has Date, Open, Close"),
        (FRAME, {"expects": Expects(features=2, outputs=1)}, "--target; the table has"),
        (FRAME, {"columns": ("Open", "Close")}, "takes 1 feature per step, but --columns names 2"),
        (FRAME, {"target": "Shut"}, "no column 'Shut'"),
        (SERIES, {"scale_from": "train.csv"}, "needs --scale"),
        (SERIES, {"expects": Expects(vocabulary_size=9)}, "token ids"),
        (with_cell("Close", None), {}, "line 12: Close is empty"),
        (with_cell("Close", "#REF!"), {}, "line 12: Close is '#REF!'"),
        (with_cell("Date", "soon"), {}, "line 12: Date is 'soon'"),
        (SERIES.assign(Close=[f"1,{i}50" for i in range(10)] * 4), {}, "ambiguous"),
        (SERIES.assign(Date=DAYS[:20].repeat(2), Ticker=["A", "B"] * 20), {}, "rows of one Ticker"),
    ],
)
def test_what_is_unclear_is_asked_for(read, frame, options, cause):
    with pytest.raises(InputError, match=cause):
        read(frame, **options)


def test_symmetric_scaling_from_a_frame():
    options = Options.of({"window": 5, "scale": "symmetric", "scale_from": SERIES[:20]})
    scaled = 2 * (CLOSE - CLOSE[:20].min()) / np.ptp(CLOSE[:20]) - 1
    check(read_data(SERIES, options), [scaled], scaled)


@pytest.mark.parametrize("names", [np.repeat([7, 2, 9], [15, 4, 21]), np.repeat(list("abc"), [15, 4, 21])])
def test_no_window_spans_two_series(read, names):
    data = read(pd.DataFrame({"Engine ID": names, "Close": CLOSE}))
    starts = [*range(10), *range(19, 35)]
    np.testing.assert_allclose(data.x[..., 0], [CLOSE[i : i + 5] for i in starts], atol=1e-5)
    np.testing.assert_allclose(data.y, CLOSE[5:][starts], atol=1e-5)
    with pytest.raises(InputError, match="no Engine ID has the 22 rows"):
        read(pd.DataFrame({"Engine ID": names, "Close": CLOSE}), window=21)


def test_a_reading_or_a_calendar_column_marks_no_series(read):
    frame = pd.DataFrame(
        {"month": np.repeat([1, 2], 20), "day": np.tile(range(20), 2), "unit": CLOSE // 10, "Close": CLOSE}
    )
    check(read(frame, target="Close"), [CLOSE], CLOSE)


def test_series_that_take_turns_or_are_only_counted(read):
    sizes = [7, 8, 15, 10]
    frame = pd.DataFrame(
        {"a": np.repeat(range(4), sizes), "b": np.concatenate([range(n) for n in sizes]), "Close": CLOSE}
    )
    expected = np.delete(CLOSE, np.flatnonzero(frame["b"] < 5))
    in_turns = frame.sort_values(["b", "a"]).rename(columns={"a": "unit"}).drop(columns="b")
    for table in (frame, in_turns):
        np.testing.assert_allclose(read(table, target="Close").y, expected, atol=1e-5)
