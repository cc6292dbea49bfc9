import csv
import json
import math

import numpy as np
import pandas as pd
import pytest
from torch.utils.tensorboard import SummaryWriter

from lstmdoctor.errors import InputError
from lstmdoctor.load.logs.reader import find_log, read_log
from tests.runs.loop import save_rows

TRAIN = [2.0, 1.25, 0.875, 0.625, 0.5, 0.375]
HELD = [1.5, 1.125, 1.0, 0.75, 0.8125, 0.6875]
ROWS = [{"epoch": n + 1, "loss": TRAIN[n], "val_loss": HELD[n]} for n in range(6)]


def read(tmp_path, name, text, *chosen):
    (tmp_path / name).write_text(text)
    return read_log([tmp_path / name], chosen)


def assert_is_the_run(log):
    assert log.curves["train"].y.tolist() == TRAIN
    assert log.curves["validation"].y.tolist() == HELD


@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("loss", "val_loss"),
        ("Training Loss", "Validation Loss"),
        ("LOSS", "VAL_LOSS"),
        ("trainLoss", "valLoss"),
        ("TRAINLOSS", "VALIDLOSS"),
        ("Loss/train", "Loss/test"),
        ("avg_train_loss", "dev-loss"),
        ("train/loss_epoch", "eval/loss"),
        ("train_mse", "valid_mse"),
        ("train", "val"),
    ],
)
def test_column_spellings(tmp_path, train, held):
    rows = [
        {"Epoch": row["epoch"], "best_val_loss": 9, "loss_scale": 8, "train_time": 7, "train_kl_loss": 6}
        | {held: row["val_loss"], train: row["loss"]}
        for row in ROWS
    ]
    if "loss" not in train.lower():
        rows = [{key: cell for key, cell in row.items() if key != "train_kl_loss"} for row in rows]
    log = read_log([save_rows(tmp_path / "log.csv", rows)])
    assert_is_the_run(log)
    assert (log.unit, log.curves["train"].x.tolist()) == ("epoch", [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_separators_and_line_endings(tmp_path, delimiter, ending):
    assert_is_the_run(
        read_log([save_rows(tmp_path / "log.csv", ROWS, delimiter=delimiter, lineterminator=ending)])
    )


@pytest.mark.parametrize(
    "document",
    [
        {"loss": TRAIN, "val_loss": HELD, "layer_sizes": [8, 8]},
        {"config": {"lr": 0.1}, "history": {"train_losses": TRAIN, "val_losses": HELD}},
        {"train": {"loss": TRAIN}, "val": {"loss": HELD}},
        {"loss": {"train": TRAIN, "val": HELD}},
        {"train": [{"loss": value} for value in TRAIN], "val": [{"loss": value} for value in HELD]},
        ROWS,
        [{"epoch": row["epoch"], "metrics": row} for row in ROWS],
        {str(row["epoch"]): {"loss": row["loss"], "val_loss": row["val_loss"]} for row in ROWS},
        json.loads(pd.DataFrame(ROWS).to_json()),
        {
            "best_metric": 0.5,
            "log_history": [
                *({"epoch": float(r["epoch"]), "step": 10 * r["epoch"], new: r[old]}
                  for r in ROWS for old, new in (("loss", "loss"), ("val_loss", "eval_loss"))),
                {"epoch": 6.0, "step": 60, "train_loss": 0.9},
            ],
        },
    ],
)  # fmt: skip
def test_json_layouts(tmp_path, document):
    assert_is_the_run(read(tmp_path, "history.json", json.dumps(document, indent=1)))


def test_json_lines_cut_off_mid_write(tmp_path):
    log = read(tmp_path, "log.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS) + '{"epoch": 7, "lo')
    assert_is_the_run(log)
    assert "1 cut-off or damaged line is left out" in log.notes[-1]


def test_losses_by_batch_beside_losses_by_epoch(tmp_path):
    log = read(
        tmp_path, "h.json", json.dumps({"train_loss": np.repeat(TRAIN, 10).tolist(), "val_loss": HELD})
    )
    assert (log.unit, log.by_batch) == ("step", True)
    assert log.curves["validation"].x.tolist() == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize("by_name", [False, True])
def test_long_tables(tmp_path, by_name):
    rows = [
        {"epoch": row["epoch"]}
        | ({"metric": key, "value": row[key]} if by_name else {"phase": split, "loss": row[key]})
        for split, key in (("train", "loss"), ("val", "val_loss"))
        for row in ROWS
    ]
    assert_is_the_run(read_log([save_rows(tmp_path / "log.csv", rows)]))


def lightning(epochs, train=TRAIN):
    rows = []
    for n in epochs:
        at = {"epoch": n, "step": 10 * n + 9}
        rows += [{"lr-Adam": 0.1, "step": 10 * n}, at | {"train_loss_step": 7.0}, at | {"val_loss": HELD[n]}]
        rows += [at | {"train_loss_epoch": train[n]}]
    return [*rows, {"epoch": epochs[-1] + 1, "step": 10 * epochs[-1] + 10, "test_loss": 0.7}]


def test_lightning_blanks_are_not_nan_and_its_nan_is_not_blank(tmp_path):
    assert_is_the_run(read_log([save_rows(tmp_path / "metrics.csv", lightning(range(6)))]))
    log = read_log([save_rows(tmp_path / "metrics.csv", lightning(range(6), [*TRAIN[:5], math.nan]))])
    np.testing.assert_equal(log.curves["train"].y, [*TRAIN[:5], math.nan])
    assert log.place(29, "step") == 2


def test_pandas_writes_nan_as_a_blank(tmp_path):
    table = pd.DataFrame(ROWS)
    table.loc[4:, ["loss", "val_loss"]] = math.nan
    table.to_csv(tmp_path / "log.csv")
    np.testing.assert_equal(
        read_log([tmp_path / "log.csv"]).curves["train"].y, [*TRAIN[:4], math.nan, math.nan]
    )


def test_a_row_cut_off_mid_write_is_not_nan(tmp_path):
    assert_is_the_run(read(tmp_path, "log.csv", pd.DataFrame(ROWS).to_csv(index=False) + "7,"))


def test_keras_without_validation(tmp_path):
    log = read_log([save_rows(tmp_path / "log.csv", [row | {"val_loss": "NA"} for row in ROWS])])
    assert list(log.curves) == ["train"]


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (
            [*ROWS[:3], {"epoch": 4, "loss": 9}, {"epoch": 5, "loss": math.nan}, *ROWS[3:]],
            "resumed at epoch 4",
        ),
        (ROWS[:4] + [row | {"epoch": row["epoch"] - 4} for row in ROWS[4:]], "read as one run"),
        ([row | {"loss": row["loss"] + 0.1} for row in ROWS] + ROWS, "only the last is judged"),
    ],
)
def test_resumed_runs(tmp_path, rows, note):
    log = read_log([save_rows(tmp_path / "log.csv", rows)])
    assert_is_the_run(log)
    assert log.curves["validation"].x.tolist() == [1, 2, 3, 4, 5, 6]
    assert note in log.notes[-1]


def test_batches_counted_within_each_epoch(tmp_path):
    rows = [{"epoch": epoch, "batch": batch, "loss": 1.0} for epoch in (1, 2) for batch in range(4)]
    log = read_log([save_rows(tmp_path / "log.csv", rows)])
    assert log.by_batch
    assert log.curves["train"].x.tolist() == [1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 2.75]


@pytest.mark.parametrize("layout", ["tags", "add_scalars", "keras"])
def test_tensorboard(tmp_path, layout):
    if layout == "keras":
        for folder, values in (("train", TRAIN), ("validation", HELD)):
            with SummaryWriter(tmp_path / folder) as writer:
                for step, value in enumerate(values):
                    writer.add_scalar("epoch_loss", value, step, new_style=True)
    else:
        with SummaryWriter(tmp_path) as writer:
            writer.add_text("loss notes", "text")
            for step, row in enumerate(ROWS):
                if layout == "tags":
                    writer.add_scalar("Loss/train", row["loss"], step)
                    writer.add_scalar("Loss/val", row["val_loss"], step)
                else:
                    writer.add_scalars("loss", {"train": row["loss"], "val": row["val_loss"]}, step)
    assert_is_the_run(find_log(tmp_path)[0])


def test_lightning_versions_are_joined_back_to_the_fresh_start(tmp_path):
    for version, rows in (
        (8, lightning(range(6), [9] * 6)),
        (9, lightning(range(4))),
        (10, lightning(range(4, 6))),
    ):
        (tmp_path / f"version_{version}").mkdir()
        save_rows(tmp_path / f"version_{version}" / "metrics.csv", rows)
    log, earlier = find_log(tmp_path)
    assert_is_the_run(log)
    assert earlier == [tmp_path / "version_8"]


def test_a_folder_with_a_file_for_each_split_among_other_files(tmp_path):
    for split, values in (("train", TRAIN), ("val", HELD)):
        save_rows(
            tmp_path / f"{split}_log.csv", [{"epoch": n, "loss": value} for n, value in enumerate(values)]
        )
    (tmp_path / "config.json").write_text('{"epochs": 6, "loss": "mse"}')
    (tmp_path / "results.json").write_text('{"test_loss": 0.7}')
    (tmp_path / "stdout.log").write_text("Epoch 1, loss 2.0\n")
    assert_is_the_run(find_log(tmp_path)[0])


def test_several_runs_are_not_mixed(tmp_path):
    for run in ("a", "b"):
        (tmp_path / run).mkdir()
        save_rows(tmp_path / run / "log.csv", ROWS)
    with pytest.raises(InputError, match="several runs"):
        find_log(tmp_path)


def test_columns_can_be_named(tmp_path):
    text = "J,K\n" + "".join(f"{a},{b}\n" for a, b in zip(TRAIN, HELD, strict=True))
    assert_is_the_run(read(tmp_path, "log.csv", text, "j", "K"))
    with pytest.raises(InputError, match=r"no loss column.*J, K"):
        read(tmp_path, "log.csv", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.json", json.dumps(TRAIN)),
        ("l.txt", "\n".join(map(str, TRAIN))),
        ("l.csv", "loss\n" + "\n".join(f"tensor({v})" for v in TRAIN)),
    ],
)
def test_a_bare_list_of_losses(tmp_path, name, text):
    assert read(tmp_path, name, text).curves["train"].y.tolist() == TRAIN


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("log.json", '{"loss": [1, 2', "not valid JSON"),
        ("log.json", "3", "no loss column"),
        ("log.csv", "", "is empty"),
        ("log.csv", "epoch,loss\n1,0.5\n2,0.4x\n3,0.3\n", "line 3: '0.4x' under loss"),
        ("watch.jsonl", '{"format": "lstmdoctor-watch", "version": 99}\n', "version 99"),
    ],
)
def test_bad_logs_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


def test_rows_sorted_by_a_spreadsheet(tmp_path):
    assert_is_the_run(
        read_log([save_rows(tmp_path / "log.csv", sorted(ROWS, key=lambda row: row["val_loss"]))])
    )


def test_a_validation_metric_of_another_kind_is_not_compared(tmp_path):
    rows = [{"loss": row["loss"], "val_mae": row["val_loss"]} for row in ROWS]
    assert list(read_log([save_rows(tmp_path / "log.csv", rows)]).curves) == ["train"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("run.txt", {"encoding": "utf-8-sig"}),
        ("run.log", {"quoting": csv.QUOTE_ALL}),
        ("run.txt", {"columns": ["loss", "val_loss", "epoch"], "lineterminator": "\r\n"}),
        ("run.txt", {"header": ["Step", "Loss", "Val Loss"], "sep": "\t"}),
        ("metrics.xlsx", None),
    ],
)
def test_a_folder_search_finds_a_log_however_it_was_saved(tmp_path, name, settings):
    if settings is None:
        pd.DataFrame(ROWS).to_excel(tmp_path / name, index=False)
    else:
        pd.DataFrame(ROWS).to_csv(tmp_path / name, index=False, **settings)
    assert_is_the_run(find_log(tmp_path)[0])
