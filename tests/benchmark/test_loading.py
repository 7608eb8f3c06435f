"""`mindspore-fused bench --load`: one run, two runs, the gate, and damaged files."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspore_fused import cli
from mindspore_fused.benchmark import results, tables
from tests.benchmark.runs import result, rows, run_of, texts, written


@pytest.fixture
def bench(tmp_path, capsys):
    """Loads each of the runs, and returns the status and all that was printed."""

    def call(*runs, options=""):
        paths = [written(tmp_path / f"{name}.json", run) for name, run in zip("abc", runs)]
        loads = [word for path in paths for word in ("--load", path)]
        status = cli.main(["bench", *loads, *options.split()])
        return status, "".join(capsys.readouterr())

    return call


def taking(fused, stock=4, **more):
    return result(ms={"fused eager": [fused] * 3, "stock eager": [stock] * 3}, **more)


def test_table(bench):
    times = {"fused compiled": [2, 2, 2], "fused eager": [0.9, 1, 1.1], "pytorch": [1500] * 3}
    status, text = bench(run_of(result(ms=times)))
    assert status == 0
    assert rows(text) == [
        {
            "workload": "gelu 8x64",
            "fused compiled": "2.00 ±0%",
            "fused eager": "1.00 ±5%",
            "pytorch": "1,500 ±0%",
            "over pytorch": "1500.00x",
            "fused, share of limit": "10.0 GB/s, 50.0%",
        }
    ]
    assert "Warning" not in text


@pytest.mark.parametrize(
    ("doubtful", "mark"),
    [
        ({"busy": 0.4}, "busy"),
        ({"ms": {"fused eager": [1, 1, 1], "stock eager": [3, 4, 5]}}, "wide spread"),
        ({"ms": {"fused eager": [1], "stock eager": [4]}}, "few rounds"),
    ],
)
def test_doubtful_rows_are_marked(bench, doubtful, mark, tmp_path):
    run = run_of(result(busy=0.02), result("layer_norm", **doubtful))
    _, text = bench(run, options=f"--plot {tmp_path}/chart.svg")
    assert [row["warning"] for row in rows(text)] == ["", mark]
    assert f"Warning, {mark}:" in text
    assert texts(tmp_path / "chart.svg").count(f"({mark})") == 1
    assert mark in rows(bench(run_of(result("layer_norm")), run)[1])[1]["warning"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("", [0, 1, 2, 3, 4]),
        ("--ops gelu", [0, 1]),
        ("--dtypes float16", [1]),
        ("--shapes 1x4x8x8", [2, 3]),
        ("--shapes 1x4/2x8x8", [4]),
        ("--causal", [0, 1, 3]),
    ],
)
def test_filters_choose_rows(bench, options, kept):
    variants = [{}, {"causal": True}, {"key_heads": 2}]
    saved = [result(), result(dtype="float16")]
    saved += [result("attention", (1, 4, 8, 8), options=each) for each in variants]
    run = run_of(*({**row, "name": str(i)} for i, row in enumerate(saved)))
    assert [int(row["workload"]) for row in rows(bench(run, options=options)[1])] == kept
    both = rows(bench(run, run, options=options)[1])
    assert sorted({int(row["workload"]) for row in both}) == kept


def test_filters_choose_sides(bench, tmp_path):
    sides = ["fused compiled", "fused eager", "stock compiled", "stock eager", "pytorch"]
    run = run_of(result(ms={side: [i + 1] * 3 for i, side in enumerate(sides)}))
    _, text = bench(run, options=f"--modes eager --against stock --json {tmp_path}/part.json")
    assert rows(text)[0]["over stock"] == "2.00x"
    part = json.loads((tmp_path / "part.json").read_text())
    assert part["sides"] == list(part["results"][0]["seconds"]) == ["fused eager", "stock eager"]


def test_an_option_that_matches_nothing_is_named(bench):
    _, text = bench(run_of(result()), options="--against stock vendor --ops gelu dense --causal")
    idle = [line.split(" matches")[0] for line in text.splitlines() if "matches nothing" in line]
    assert idle == ["--ops dense", "--against vendor", "--causal"]


def test_two_runs(bench, tmp_path):
    before = run_of(result(ms={"fused eager": [1.8, 2, 2.2]}), result("gone"))
    after = run_of(result("new"), result(ms={"fused eager": [0.9, 1, 1.1]}))
    status, text = bench(before, after, options=f"--plot {tmp_path}/chart.svg")
    first, *others = rows(text)
    assert status == 0
    assert list(first.values()) == [
        *("gelu 8x64", "fused eager", "2.00 ±5%", "1.00 ±5%"),
        *("2.00x", f"{1.9 / 1.05:.2f} to {2.1 / 0.95:.2f}"),
    ]
    assert [(row["first"] == "absent", row["second"] == "absent") for row in others] == [
        *[(False, True)] * 2,
        *[(True, False)] * 2,
    ]
    assert "machines differ" not in text
    assert "2.00x" in texts(tmp_path / "chart.svg")


def test_rows_of_one_name_are_paired_in_order(bench):
    _, text = bench(run_of(taking(1), taking(3)), run_of(taking(2), taking(1)))
    assert [row["second over first"] for row in rows(text)[::2]] == ["0.50x", "3.00x"]


@pytest.mark.parametrize(
    ("fact", "is_hardware"), [("threads", True), ("processor_model", True), ("mindspore", False)]
)
def test_different_machines(bench, fact, is_hardware):
    _, text = bench(run_of(result(), **{fact: "7"}), run_of(result(), **{fact: "9"}))
    assert f"{fact}: 7 in the first run, and 9 in the second" in text
    assert ("the machines differ" in text) == is_hardware


def test_a_fact_that_one_run_lacks_is_no_difference(bench):
    runs = run_of(result()), run_of(result(), processor_model="9")
    assert "differ" not in bench(*runs)[1] + bench(*runs[::-1])[1]


@pytest.mark.parametrize(
    ("after", "failure"),
    [
        ([taking(1.1)], None),
        ([taking(1, stock=40)], None),
        ([taking(1), result("new")], None),
        ([taking(1.25)], "gelu 8x64, fused eager: 0.8x is below 0.9x"),
        ([result(ms={}, faults={"fused eager": "off by 1"})], "fused eager: off by 1"),
        ([result(ms={"stock eager": [4]})], "fused eager: the second run lacks it"),
    ],
)
def test_gate(bench, after, failure):
    status, text = bench(run_of(taking(1)), run_of(*after), options="--fail-below 0.9")
    regressions = [line for line in text.splitlines() if line.startswith("Regression")]
    assert status == len(regressions) == (failure is not None)
    assert all(failure in line for line in regressions)


def test_gate_on_a_users_sides(bench):
    def run(mine):
        times = {"mine": [mine] * 3, "theirs": [1] * 3}
        return {**run_of(result(ms=times)), "pairs": [["theirs", "mine"]]}

    assert [bench(run(1), run(t), options="--fail-below 0.9")[0] for t in (1, 2)] == [0, 1]


def test_a_gate_that_compares_nothing_fails(bench):
    before, after = run_of(result(ms={"pytorch": [1]})), run_of(result(ms={"pytorch": [9]}))
    status, text = bench(before, after, options="--fail-below 0.9")
    assert (status, "no side under test" in text) == (2, True)


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([run_of(result())], "--ops dense", "leave nothing of"),
        ([run_of(result())], "--modes compiled", "leaves no fused side"),
        ([run_of(result())] * 3, "", "compares two, not 3"),
        ([run_of(result())], "--fail-below 1", "compares two runs"),
        ([run_of(result()), run_of(result("dense"))], "", "no workload in common"),
    ],
)
def test_refusals(bench, runs, options, message):
    status, text = bench(*runs, options=options)
    assert (status, message in text) == (2, True)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({"format": 1, "best": None, "top_ema": []}, "`machine`"),
        ({**run_of(), "format": 2}, "$.format"),
        ([], "Expected `object`"),
        ({**run_of(result()), "sides": []}, "lack 'fused eager'"),
        *[
            (run_of(result(ms={"fused eager": times})), "$.results[0].seconds")
            for times in ([], [0], [-1], [math.nan], [math.inf])
        ],
    ],
)
def test_a_wrong_file_is_named(bench, run, cause):
    status, text = bench(run_of(result()), run)
    assert status == 2
    assert "b.json" in text
    assert cause in text


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "mach', b"\x89PNG\xff", b"[" * 10**5, None]
)
def test_an_unreadable_file_is_named(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "run.json").write_bytes(content)
    assert cli.main(["bench", "--load", str(tmp_path / "run.json")]) == 2
    assert "run.json" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(encoding, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(run_of(result()), indent=2), encoding)
    assert results.load(tmp_path / "run.json").sides == ["fused eager", "stock eager"]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, "", "x", 0, -1, 1e308, 10**400, True, [], {}, [[]], ...]))
def test_any_damage_is_shown_or_named(tmp_path_factory, data, value):
    run = json.loads(json.dumps(run_of(result(busy=0.5, faults={"pytorch": "no"}))))
    container, key = data.draw(st.sampled_from(list(places(run))))
    if value is ...:
        del container[key]
    else:
        container[key] = value
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    written(path, run)
    try:
        loaded = results.load(path)
        text = tables.of_run(loaded) + tables.of_changes(loaded, loaded, "ab")
    except ValueError as error:
        text = str(error)
    assert "| workload" in text or str(path) in text


NAMES = [
    "gelu [/x]",
    "[bold]a[/bold]",
    ":smile:",
    r"$\frac{$ and $x$",
    "_mine",
    "<b>&amp;",
    "层归一化",
]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("is_sweep", [False, True])
def test_names_stay_text(bench, is_sweep, tmp_path):
    times = dict.fromkeys(["first", *NAMES], (1, 1, 1))
    sizes = [4, 8] if is_sweep else [4]
    saved = [result(name, (size,), ms=times) for name in NAMES for size in sizes]
    run = {**run_of(*saved), "pairs": [[name, "first"] for name in NAMES]}
    status, text = bench(run, options=f"--plot {tmp_path}/chart.svg")
    assert status == 0
    assert [row["workload"] for row in rows(text)] == [row["name"] for row in saved]
    assert set(rows(text)[0]) >= set(NAMES)
    drawn = texts(tmp_path / "chart.svg")
    for name in NAMES:
        assert sum(text.startswith(name) for text in drawn) == 2  # A row's, and the legend's.
