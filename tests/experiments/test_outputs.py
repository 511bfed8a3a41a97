import csv
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from sb3_twotimescale.experiments.outputs import Outputs
from sb3_twotimescale.experiments.results import group_records
from sb3_twotimescale.experiments.runs import Record
from sb3_twotimescale.experiments.study import load_study

BASE_STUDY = {"envs": "CartPole-v1", "steps": 100, "seeds": 2}


def make_record(score, seconds=10.0, **overrides):
    """Return the record of a 100-step run whose returns increase linearly to ``score``."""
    steps = list(range(10, 101, 10))
    times = [seconds * step / 100 for step in steps]
    returns = [score * step / 100 for step in steps]
    fields = {
        "steps": 100,
        "seconds": seconds,
        "episodes": {"step": steps, "seconds": times, "return": returns, "length": [10] * 10},
        "evaluations": [{"step": steps[i], "seconds": times[i], "returns": [returns[i]]} for i in (4, 9)],
        "logs": [
            {"step": step, "seconds": time, "timescale/slow_step": 1 / step}
            for step, time in zip(steps, times, strict=True)
        ],
    }
    return Record(**fields | overrides)


def assign_records(study, *records_by_cell):
    """Return the records by run name. A cell can have fewer records than runs."""
    return {
        run.name: record
        for cell, records in zip(study.cells, records_by_cell, strict=True)
        for run, record in zip(cell.runs, records, strict=False)
    }


def make_outputs(study, *records_by_cell):
    return Outputs(study, assign_records(study, *records_by_cell), errors={}, model_paths={})


def test_summary_has_scores_times_and_improvement_probabilities():
    study = load_study(BASE_STUDY, algos=["tt_dqn", "dqn"], envs={"CartPole-v1": {"target": 100}}, seeds=3)
    tt_records = [make_record(score, seconds=2) for score in (100, 200, 600)]
    sb3_records = [make_record(score) for score in (50, 50, 200)]
    [result] = group_records(study, assign_records(study, tt_records, sb3_records))
    tt_row, sb3_row = result.make_summary_rows()
    assert tt_row["iqm"] == 300
    assert tt_row["training_iqm"] == 285
    assert tt_row["seconds"] == 2
    assert tt_row["baseline"] == "dqn"
    assert tt_row["improves"] == pytest.approx(7.5 / 9)
    assert tt_row["reached"] == 3
    assert tt_row["steps_to_target"] == 50
    assert tt_row["seconds_to_target"] == 1
    assert sb3_row["improves"] is None
    assert sb3_row["reached"] == 1
    assert sb3_row["seconds_to_target"] is None  # the median run did not reach the target


def test_diverged_run_scores_lowest_episode_return():
    study = load_study(BASE_STUDY, algos=["tt_dqn", "dqn"])
    diverged = make_record(100, status="diverged", steps=50, evaluations=[])
    records = assign_records(study, [make_record(100), diverged], [make_record(20), make_record(20)])
    [result] = group_records(study, records)
    row = result.make_summary_rows()[0]
    expected_iqm = (100 + 2) / 2  # 2 is the lowest return of any episode
    assert row["finished"] == row["diverged"] == 1
    assert row["iqm"] == expected_iqm
    assert row["improves"] == 0.5
    assert result.arms[0].compute_training_curve(10, "std").returns.value[-1] == expected_iqm


def test_half_std_band_spans_half_a_standard_deviation():
    study = load_study(BASE_STUDY, algos="dqn")
    [result] = group_records(study, assign_records(study, [make_record(100, 4), make_record(300, 8)]))
    curve = result.arms[0].compute_training_curve(20, "half_std")
    assert [values[-1] for values in curve.returns] == [190, 190 - 47.5, 190 + 47.5]
    assert curve.steps[-1] == 100
    assert curve.seconds[-1] == 6


def test_grid_over_both_step_sizes_produces_heat_map():
    grid = {"learning_rate": [0.1, 0.2, 0.3, 0.4, 0.5], "tau.scale": [0.01, 0.02]}
    study = load_study(BASE_STUDY, algos="tt_dqn", grid=grid, eval_every=50, seeds=1)
    scores = [1000 * cell.point["tau.scale"] + 10 * cell.point["learning_rate"] for cell in study.cells]
    records_by_cell = [[make_record(score)] for score in scores]
    outputs = make_outputs(study, *records_by_cell)
    assert outputs.summary[1]["grid.learning_rate"] == 0.1
    assert outputs.summary[1]["grid.tau.scale"] == 0.02
    assert "tt_dqn, β = 0.1, α₀ = 0.02" in outputs.report
    plots = {plot.name: plot for plot in outputs.plots}
    assert list(plots) == [
        f"CartPole-v1_{name}" for name in ("training", "evaluation", "scores", "timescales", "heatmap")
    ]
    axes = plots["CartPole-v1_heatmap"].figure.axes[0]
    np.testing.assert_allclose(axes.collections[0].get_array(), [[11, 12, 13, 14, 15], [21, 22, 23, 24, 25]])
    assert axes.get_ylabel() == "Slow step α (tau.scale)"
    assert axes.get_yticklabels()[1].get_text() == "0.02"
    assert "the best 7" in plots["CartPole-v1_training"].caption
    assert plots["CartPole-v1_heatmap"].render_image("png").startswith(b"\x89PNG")
    assert plots["CartPole-v1_heatmap"].render_image("pdf").startswith(b"%PDF")


def test_aggregate_normalizes_scores_and_excludes_incomplete_arms():
    arms = {"tt": "tt_dqn", "sb3": "dqn", "partial": {"algo": "a2c", "envs": "A-v0"}}
    study = load_study(BASE_STUDY, arms=arms, envs={"A-v0": None, "B-v0": {"score_range": [0, 1000]}})
    scores_by_cell = [(10, 8), (2, 4), (0, 5), (600, 900), (100, 500)]  # the range on A-v0 is 0 to 10
    records_by_cell = [[make_record(score) for score in scores] for scores in scores_by_cell]
    outputs = make_outputs(study, *records_by_cell)
    assert [(row["arm"], row["iqm"]) for row in outputs.aggregate] == [
        ("tt", pytest.approx((0.8 + 0.9) / 2)),
        ("sb3", pytest.approx((0.2 + 0.4) / 2)),
    ]
    assert "lack one of these environments: partial" in outputs.report
    thresholds, fractions = outputs.plots[0].figure.axes[1].lines[0].get_data()
    assert np.interp([0.5, 0.7, 0.85, 0.95], thresholds, fractions).tolist() == [1, 0.75, 0.5, 0.25]
    outputs.plots = []
    files = outputs.render_files([])
    assert next(csv.DictReader(io.StringIO(files["aggregate.csv"].decode())))["runs"] == "4"
    assert "tt &  & 4 & 0.85 {[}" in files["summary.tex"].decode()


@pytest.mark.usefixtures("no_figures")
def test_latex_table_contains_summary_with_escaped_labels():
    study = load_study(BASE_STUDY, arms={"[a_b] 5% & \\input{x} α--$": "dqn"}, envs="E_1-v0")
    outputs = make_outputs(study, [make_record(-100, cpu_seconds=8.0)] * 2)
    lines = outputs.render_files([])["summary.tex"].decode().splitlines()
    assert lines[3] == r"Arm & Steps & Runs & Final IQM & Training & Wall (s) & CPU (s) \\"
    assert lines[5] == r"\multicolumn{7}{l}{\textit{E\_1-v0}} \\"
    label, *cells = lines[6].split(" & ")
    assert label == r"{[}a\_b] 5\% \& \textbackslash{}input\{x\} $\alpha$-{}-\$"
    assert cells == ["100", "2", "$-$100.0 {[}$-$100.0, $-$100.0]", "$-$95.0", "10.0", r"8.0 \\"]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.links = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_labels_are_escaped_and_report_is_self_contained():
    labels = ["<i>x</i>", "=1+1", "../a/b", r"$\oops$", "_hidden", 'a, "b"', "日本語"]
    arms = {label: {"algo": "dqn", "settings": {"batch_size": size}} for size, label in enumerate(labels, 2)}
    study = load_study(BASE_STUDY, arms=arms, envs="../<u>/x-v0", title="<script>1</script>")
    records_by_cell = [[make_record(1), make_record(2)] for _ in labels]
    files = make_outputs(study, *records_by_cell).render_files(["svg"])

    page = ParsedPage(files["report.html"].decode())
    assert {*labels, study.title} <= set(page.texts)
    assert page.tags.isdisjoint({"i", "u", "script", "link"})
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3
    rows = list(csv.DictReader(io.StringIO(files["summary.csv"].decode())))
    assert [row["arm"] for row in rows] == [f"'{label}" if label == "=1+1" else label for label in labels]
    svg = ElementTree.fromstring(files["figures/u-x-v0_training.svg"])
    assert set(labels) <= {text.strip() for text in svg.itertext()}
    assert not any(".." in name for name in [*files, *(run.name for run in study.runs)])


@pytest.mark.parametrize(
    "records",
    [[], [Record("diverged", "NaN")], [Record(steps=100, evaluations=[{"step": 100, "seconds": 0, "returns": [0.0]}])]],
    ids=["no run", "diverged at step 0", "no episode ended"],
)
@pytest.mark.filterwarnings("error")
def test_report_handles_missing_data(records):
    study = load_study(BASE_STUDY, algos=["dqn", "a2c"], eval_every=10)
    outputs = make_outputs(study, records * 2, records)
    assert [row["missing"] for row in outputs.summary] == [2 - 2 * len(records), 2 - len(records)]
    assert not any("nan" in text for text in ParsedPage(outputs.report).texts)
