import csv
import itertools
import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

from hf_icv.cli.app import main
from hf_icv.maths.metrics import mean_with_interval, wins
from hf_icv.research.scoreboard import SWEPT_WEIGHTS, Scoreboard, swept_candidates
from tests.support.tiny import LABELS, STATEMENTS


def test_the_grid_is_the_posts_45_settings():
    levels, expected = (0, Fraction(1, 4), 1, 4), set()
    for beta, gamma, sigma in itertools.product(levels, (0, 1), levels):
        for alpha in (0, beta + gamma + sigma):
            if alpha or gamma or sigma:
                expected.add(tuple(Fraction(weight) / (beta + gamma + sigma) for weight in (alpha, beta, gamma, sigma)))
    assert len(SWEPT_WEIGHTS) == len(expected) == 45
    np.testing.assert_allclose(sorted(SWEPT_WEIGHTS), np.array(sorted(expected), dtype=float), atol=1e-8)


@pytest.mark.heavy
def test_the_mean_auroc_and_its_interval_match_scikit_learn_and_scipy():
    torch.manual_seed(0)
    labels = (torch.arange(60) < 20).double()
    scores = (torch.randn(2, 60) + labels).round()

    def mean_auroc(positives, negatives):
        rows = np.concatenate([positives, negatives])
        return np.mean([roc_auc_score(labels[rows], row[rows]) for row in scores])

    classes = np.arange(20), np.arange(20, 60)
    expected = bootstrap(classes, mean_auroc, n_resamples=500, method="percentile", rng=0).confidence_interval
    value, *interval = mean_with_interval(wins(scores, labels), seed=0)
    assert value == pytest.approx(mean_auroc(*classes))
    assert interval == pytest.approx(list(expected), abs=0.02)


def test_a_term_that_alone_decides_the_outcome_gets_the_whole_effect():
    labels = torch.tensor([0.0, 1.0] * 5)
    scores = {
        name: [labels[None] * (w.invariance > 0)] * 2 for name, w in zip(swept_candidates(), SWEPT_WEIGHTS, strict=True)
    }
    effects = Scoreboard({0: scores}, labels, {"test": labels}, 0).comparison(0, {}).effects
    found = {term: areas.all_layers["test"].value for term, areas in effects.items()}
    assert found == pytest.approx({"variance": 0, "invariance": 0.5, "covariance": 0, "supervision": 0}, abs=1e-6)


@pytest.mark.heavy
def test_a_sweep_on_a_users_statements(base_folder, tmp_path, capsys):
    with (tmp_path / "s.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("statement", "label"), *zip(STATEMENTS, LABELS, strict=True), ("Unsure.", "")])
    command = f"probe sweep {tmp_path}/s.csv --model {base_folder} --out {tmp_path} --layers 1-2 --json"
    command += " --template default --template standardized"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(command.split())
    found = json.loads(capsys.readouterr().out)
    assert found == json.loads((tmp_path / "sweep.json").read_text())
    assert list(found) == ["default", "standardized"]
    sweep = found["default"]
    assert (sweep["fitted_examples"], sweep["validation_examples"], sweep["test_examples"]) == (19, 6, {"held-out": 6})
    assert {probe["layer"] for probe in sweep["probes"]} <= {1, 2}
    with pytest.raises(SystemExit, match=r"^1$"):
        main(command.split())
    assert "holds a sweep already" in capsys.readouterr().err
