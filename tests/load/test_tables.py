import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lstmdoctor.errors import InputError
from lstmdoctor.load import tables
from lstmdoctor.load.tables import read_table

FRAME = pd.DataFrame(
    {
        "Date": [f"2024-01-{day:02}" for day in range(1, 13)],
        "Price": [1200.5 + 3.25 * i for i in range(12)],
        "Volume": [423594 + 300_001 * i for i in range(12)],
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)


def styled(separator, swap):
    rows = [
        [day, f"{price:,}".translate(swap), f"{volume:,}".translate(swap)]
        for day, price, volume in FRAME.values
    ]
    return pd.DataFrame(rows, columns=FRAME.columns).to_csv(sep=separator, index=False)


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **how):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return read_table(tmp_path / "table.csv", **how)

    return write_and_read


SAVED = {
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",", "   "),
    "spaces around": CLEAN.replace(",", " , "),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands commas": styled(",", {}),
    "thousands points": styled(";", str.maketrans(",.", ".,")),
    "thousands spaces": styled(";", str.maketrans(",.", "\xa0,")),
    "dollars": CLEAN.replace(",12", ",$12"),
    "title": "Prices, daily,\n,,\n" + CLEAN,
    "details": "# Exported; by hand\nLatitude,52.5,\nStation,7\n\n" + CLEAN,
    "a table of details": "lat,lon,height,zone\n52.5,13.4,38,1\n\n" + CLEAN,
    "units": f"{HEADER}\nday,EUR,pieces\n{BODY}",
    "groups": ",Market,Market\n" + CLEAN,
    "savetxt": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n2024-01-05", "\n\n,,\n  \n2024-01-05") + ",,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "joined": CLEAN.replace("2024-01-07", f"{HEADER}\n2024-01-07"),
    "total": CLEAN + "Total,1,2\nAverage,3,4\n",
    "unlabelled total": CLEAN + f",{FRAME.Price.sum()},\n",
    "subtotal": CLEAN.replace("2024-01-07", "Subtotal,1,2\n2024-01-07"),
    "total on top": f"{HEADER}\nTotal,1,2\n{BODY}",
    "mean in German": CLEAN + "Mittelwert,1,2\n",
    "footnote": CLEAN + "\nSource: the exchange\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(read, name):
    table = read(SAVED[name])
    assert table.to_dict("list") == FRAME.to_dict("list") and table["Price"].dtype == float


def test_rows_keep_their_line_numbers_and_what_is_dropped_is_noted(read):
    table = read(f"Title\n\n{CLEAN}\nTotal,1,2\n")
    assert table.index[0] == 4 and "line 17" in table.attrs["notes"][0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5\n2.5\n", {"0": [1.5, 2.5]}),
        ("1 2.5\n3 4.5\n", {"0": [1, 3], "1": [2.5, 4.5]}),
        ("1,5\n2,6\n", {"0": [1, 2], "1": [5, 6]}),
        ("flow rate\n1,5\n2,25\n", {"flow rate": [1.5, 2.25]}),
        ("0,1\n0.5,0.25\n0.1,0.2\n", {"0": [0.5, 0.1], "1": [0.25, 0.2]}),
        (",a\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "a": [5, 6]}),
        ("a,a\n1,2\n", {"a": [1], "a.1": [2]}),
        ('"a","b"\n"1",5,6\n"2",7,8\n', {"Unnamed: 0": [1, 2], "a": [5, 7], "b": [6, 8]}),
        ("day,2023,note\n1,5,a\n2,6,b\n", {"day": [1, 2], "2023": [5, 6], "note": ["a", "b"]}),
        ("a;b\n1,234;7\n2,345;8\n", {"a": ["1,234", "2,345"], "b": [7, 8]}),
        ("a,b\n1,2\n2,oops\n3,4\n4,5\n", {"a": [1, 2, 3, 4], "b": [2, "oops", 4, 5]}),
    ],
)
def test_small_tables(read, text, expected):
    assert read(text).to_dict("list") == expected


def test_a_sparse_log_tells_blank_from_nan(read):
    log = read("step,loss,val_loss\n1,0.5,\n2,,0.4\n3,nan,\n4,,inf\n", sparse=True)
    assert log["val_loss"].tolist() == [None, 0.4, None, math.inf]
    assert log["loss"][3] is None and math.isnan(log["loss"][4])


def test_a_column_that_starts_late_keeps_its_name(read):
    log = read("step,loss,test\n" + "".join(f"{i},0.5,\n" for i in range(300)) + "300,,0.25\n")
    assert len(log) == 301 and log["test"].iloc[-1] == 0.25


@given(st.lists(st.floats(-1e9, 1e9), min_size=6, max_size=20), st.sampled_from([",.", ";,", "\t,", ";."]))
def test_any_numbers_survive(tmp_path_factory, values, style):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    frame = pd.DataFrame({"a": values, "b": 0.5})
    frame.to_csv(path, sep=style[0], decimal=style[1], index=False)
    np.testing.assert_allclose(read_table(path), frame, atol=1e-12)


def test_excel_and_parquet(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["prices"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    FRAME.set_index("Date").to_parquet(tmp_path / "table.parquet")
    for name in ("book.xlsx", "table.parquet"):
        assert read_table(tmp_path / name).to_dict("list") == FRAME.to_dict("list")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER, "no rows of data"),
        ("\n\n", "no rows of data"),
        (CLEAN.replace("1203.75", "1,203.75"), "line 3 has more fields"),
        ("a,b\n" + "1,2\n" * 300 + "1,2,3\n", "line 302 has too many fields"),
        (CLEAN + '"open,1,2\n', "quotation mark"),
        ("a" * 2**21, "limit"),
    ],
    ids=range(6),
)
def test_broken_tables_get_their_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_workbook_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 1000)
    FRAME.to_excel(tmp_path / "book.xlsx", startrow=500)
    with pytest.raises(InputError, match="limit"):
        read_table(tmp_path / "book.xlsx")
