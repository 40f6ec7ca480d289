"""The parts of the benchmarks that need no GPU: drawing cases, fitting the cost model, and summing up."""

import re
import sys

import draws
import fit_plans
import numpy as np
import pytest
import report


@pytest.mark.parametrize("fewest", [1, 64])
def test_token_counts_cover_their_range_evenly(fewest):
    edges = np.geomspace(fewest, 8192, 5).round()
    drawn = [draws.token_counts(seed, (768, 2304), 4, fewest) for seed in range(200)]
    whole = np.array([counts for counts in drawn if len(counts) == 4], float)  # repeats are dropped
    assert len(whole) > 190
    assert (edges[:-1] <= whole).all() and (whole <= edges[1:]).all()
    assert np.log(whole[:, 1:]).mean(0) == pytest.approx(np.log(edges[1:-1] * edges[2:]) / 2, abs=0.15)


def test_token_counts_depend_on_the_seed_and_the_shape_alone():
    first = draws.token_counts(1, (4096, 4096), 9)
    assert first == draws.token_counts(1, (4096, 4096), 9) == [3, 15, 23, 59, 268, 850, 1672, 6077]
    assert draws.token_counts(2, (4096, 4096), 9) != first != draws.token_counts(1, (4096, 11008), 9)


def line(shape, m, time, terms, cost_class=0, chosen=False):
    """Writes a plan's time as time_plans does."""
    plan = f"persistent,256,160,64,1,0,0,1,{'chosen' * chosen}"
    return f"semi bf16 bf16 {m} {shape[0]} {shape[1]},{plan},{time},{cost_class}, {' '.join(map(str, terms.ravel()))}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(command, lines, *options):
        (tmp_path / "times.csv").write_text("\n".join(lines))
        monkeypatch.setattr(sys, "argv", ["fit_plans.py", command, str(tmp_path / "times.csv"), *options])
        fit_plans.main()
        return capsys.readouterr().out

    return run


def test_the_fit_finds_known_weights_and_never_sees_the_shapes_that_are_held_out(run, tmp_path):
    random = np.random.default_rng(0)
    weights = random.uniform(0.5, 2, (2, 4, 12)) * (np.arange(12) < 2)
    lines = []
    for shape in fit_plans.FIT_SHAPES:
        for plan in range(16):
            terms = random.lognormal(0, 0.5, (4, 12)) * (np.arange(12) < 2)
            sums = (terms * weights[plan % 2]).sum(1)
            time = np.linalg.norm(sums[:3], 4) + sums[3]
            lines.append(
                line(shape, plan // 4, time * (10 if shape in fit_plans.HELD_OUT else 1), terms, plan % 2)
            )
    (tmp_path / "semi").mkdir()
    output = run("fit", lines, "--into", str(tmp_path))
    assert (
        f"held out, semi bf16 bf16, {4 * len(fit_plans.HELD_OUT)} cases: the chosen plan is 0.0% behind"
        in output
    )
    declaration, numbers = (tmp_path / "semi/cost_weights.h").read_text().split("=")
    assert declaration.endswith("kCostWeights[2][4][12] ")
    found = np.array(re.findall(r"\d[\d.e+-]*", numbers), float)
    np.testing.assert_allclose(found, weights.ravel(), rtol=0.01)


def test_the_chosen_plans_are_judged_against_the_best(run):
    shape, terms = fit_plans.HELD_OUT[0], np.ones((4, 12))
    plans = [(1, 10, False), (1, 12, True), (2, 5, True), (2, 9, False), (3, 7, False)]
    lines = [line(shape, m, time, terms, chosen=chosen) for m, time, chosen in plans]
    assert run("test", [*lines, "portable bf16 bf16 8 64 64 32 0.1,tiled,32,16,32,1,6,0,chosen,3.5"]) == (
        "held out, semi bf16 bf16, 2 cases: the chosen plan is 10.0% behind the best on average, "
        "and 20.0% at worst (semi bf16 bf16 1 3072 768)\n"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "no times"),
        (["semi bf16 bf16 1 768 2304,persistent,256,160,64,1,0,0,1,wrong"], "wrong answer"),
        ([line((768, 2304), 1, 5, np.ones((4, 12)), cost_class=1)], "cost class 0"),
    ],
)
def test_the_fit_refuses_times_that_it_cannot_use(run, lines, message):
    with pytest.raises(SystemExit, match=message):
        run("fit", lines)


def test_the_sweep_reports_the_worst_pair_even_if_they_are_not_neighbours(capsys):
    times = {512: 60, 100: 30, 400: 95, 450: 70, 600: 100}
    report.print_sweep(
        [{"case": "2:4", "k": 8, "n": 16, "m": m, "us": {"ours": us}} for m, us in times.items()]
    )
    assert "| 2:4 | 8 x 16 | 400: 95.0 | 512: 60.0 | 1.58 |" in capsys.readouterr().out
