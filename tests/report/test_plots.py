import io
from dataclasses import fields, is_dataclass

import matplotlib
import numpy as np
import pytest
from PIL import Image, ImageColor

from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.data import answers_by_class, predicted_changes, predicted_values
from lstmdoctor.report.plots.gates import closed_against_open
from lstmdoctor.report.plots.registry import DECLARED, Gallery
from lstmdoctor.report.plots.sequence import memory_events, one_sequence
from lstmdoctor.report.plots.weights import slice_scores
from lstmdoctor.results import Predictions
from lstmdoctor.rules.engine import all_rules
from tests.report.diagnoses import diagnosis, finding, measured

PROOFS_ONLY = [finding(rule) for rule in ("gate-order", "partial-forget-bias", "unscaled-input")]


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def drawn(draw, *arguments):
    with canvas.house_style():
        return draw(*arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "size",
    [
        {"units": 1, "steps": 1, "cell": "rnn"},
        {"units": 1024, "steps": 40, "name": "../$a^$/" * 40, "vocabulary": ["$x^$", "猫", "W" * 99, "\n"]},
        {"units": 3, "steps": 20_000, "cell": "gru"},
    ],
)
def test_nothing_runs_off_a_picture_at_any_size(size):
    pictures = Gallery(measured(*PROOFS_ONLY, **size)).pictures()
    assert len(pictures) >= 7
    for picture in pictures:
        image = pixels(picture.png)
        edges = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
        assert (edges == 255).all(), picture.file
        assert "/" not in picture.file and len(picture.file) < 120


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_model_full_of_nan_or_inf_still_gets_its_pictures(poison):
    def spoil(value):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value[...] = poison
        elif isinstance(value, dict):
            for item in value.values():
                spoil(item)
        elif is_dataclass(value):
            spoil({field.name: getattr(value, field.name) for field in fields(value) if field.name != "x"})

    broken = measured(*PROOFS_ONLY)
    broken.exhibits.predictions = Predictions(False, *np.ones((4, 9)))
    spoil(broken.layers[0])
    spoil(broken.exhibits)
    assert {"lstm.l0-sequence.png", "lstm.l0-gates.png"} <= {p.file for p in Gallery(broken).pictures()}


def test_plots_prove_only_rules_that_exist():
    Gallery(diagnosis())
    assert {rule for plot in DECLARED for rule in plot.proves} <= all_rules().keys()


def test_a_finding_gets_the_picture_of_its_own_layer():
    both = measured(name="lstm.l1")
    both.layers += measured(name="lstm.l1_reverse").layers + measured(name="other.l0").layers
    gallery = Gallery(both)
    assert gallery.proof_of(finding(where="lstm.l1_reverse")).file == "lstm.l1_reverse-saturation.png"
    assert gallery.proof_of(finding(where="lstm")).file == "lstm.l1-saturation.png"
    assert gallery.proof_of(finding("dead-hidden-state", where="head.0")) is None
    assert gallery.proof_of(finding("batch-mixing")) is None


def test_the_users_matplotlib_settings_are_neither_used_nor_changed():
    plain = Gallery(measured()).proof_of(finding()).png
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        assert Gallery(measured()).proof_of(finding()).png == plain
        assert matplotlib.rcParams["text.usetex"]


def test_saturation_is_drawn_to_scale():
    model = measured()
    for gate in model.layers[0].gates.values():
        gate.unit_closed, gate.unit_open = np.full(8, 0.6), np.full(8, 0.3)
    image = pixels(canvas.to_png(drawn(closed_against_open, model, model.layers[0]), "", "", ""))
    closed, opened = ((image == ImageColor.getrgb(c)).all(-1).sum() for c in (canvas.BLUE, canvas.ORANGE))
    assert closed / opened == pytest.approx(2, rel=0.05)


def test_writes_and_holds_are_marked_where_they_happen():
    forget, gate_in = np.full((20, 2), 0.95), np.full((20, 2), 0.1)
    forget[[7, 12], 0], gate_in[[7, 15], 0] = 0.1, 0.9  # only step 7 has both the dip and the spike
    forget[:, 1], gate_in[:, 1] = 0.1, 0.9  # always writing is no event
    writes, holds = memory_events(measured().layers[0], {"forget": forget, "input": gate_in})
    assert np.argwhere(writes).tolist() == [[7, 0]]
    assert np.flatnonzero(holds[:, 0]).tolist() == [*range(7), *range(13, 20)]
    assert not holds[:, 1].any()


def test_each_token_stands_under_its_own_step():
    model = measured(steps=4, vocabulary=["a", "b"])
    model.exhibits.sequence.inputs = np.array([1, 0, 7, 1])
    figure = drawn(one_sequence, model, model.layers[0])
    texts = [text for text in figure.axes[0].texts if text.get_horizontalalignment() == "center"]
    labels = sorted((text.get_position()[0], text.get_text()) for text in texts)
    assert labels == [(1, "b"), (2, "a"), (3, "7"), (4, "b")]


def test_answers_are_counted_by_class():
    model = measured()
    model.exhibits.predictions = Predictions(
        True, np.array([5, 5, 5, 2]), np.array([5, 2, 9, 2]), np.full(4, 2)
    )
    bars = drawn(answers_by_class, model).axes[0].containers
    assert [list(bar.datavalues) for bar in bars] == [[1, 1, 0], [0, 2, 0], [2, 1, 1]]


def test_a_copy_of_the_last_value_lies_level_though_it_tracks_its_targets():
    model, walk = measured(), np.random.default_rng(0).normal(size=501).cumsum()
    model.exhibits.predictions = Predictions(False, walk[:-1], walk[1:], np.full(500, walk.mean()), walk[:-1])
    values, changes = (drawn(draw, model).axes[0].lines[0] for draw in (predicted_values, predicted_changes))
    assert np.corrcoef(*values.get_data())[0, 1] > 0.95
    assert np.array_equal(changes.get_xdata(), np.diff(walk)) and not changes.get_ydata().any()
    assert Gallery(model).proof_of(finding("lagged-copy", where="model")).file == "forecast.png"


def test_weights_that_look_in_order_are_not_offered_as_proof_of_disorder():
    model = measured()
    model.layers[0].slice_scores = {"input": 7.8, "forget": 7.8, "candidate": 0.3, "output": 7.8}
    assert drawn(slice_scores, model, model.layers[0]) is None


def test_a_long_curve_keeps_its_one_spike():
    values = np.zeros(20_000)
    values[12_345] = 9
    _, (axes,) = canvas.panels("", "")
    canvas.line(axes, np.arange(20_000), values)
    x, y = axes.lines[0].get_data()
    assert len(y) <= 800 and y.max() == 9 and abs(x[y.argmax()] - 12_345) < 50
