import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from concept_erasure import LeaceEraser
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from hf_icv import VincsFitter
from tests.support.oracles import cosine, top_eigenvector, vincs_matrix, vincs_terms

NAMES = ("variance", "invariance", "covariance", "supervision")
SIZE = 40  # large enough for the Lanczos path
WEIGHTS = [
    (1, 0, 0, 0),
    (0, 0, 1, 0),
    (0, 0, 0, 1),
    (1, 0, 1, 0),
    (1, 1, 0, 0),
    (0, 1, 1, 1),
    (1, 0.5, 1, 4),
    (1, 9, 2, 0.1),
]
ERASURES = [("choice",), ("template",), ("choice", "template")]


def named(weights):
    return dict(zip(NAMES, weights, strict=True))


def random_data(seed=0, examples=60, templates=3, size=SIZE):
    """Correlated activations in which every term differs, and a third of the labels unknown."""
    torch.manual_seed(seed)

    def mixed(*shape):
        return torch.randn(*shape, size, dtype=torch.float64) @ torch.randn(size, size, dtype=torch.float64) / size**0.5

    labels = (torch.arange(examples) % 5 < 2).double()
    truth = torch.stack([1 - labels, labels], dim=1)[:, None, :, None] * mixed(1)
    x = mixed(examples, templates, 2) + mixed(examples, 1, 2) + mixed(examples, 1, 1) + mixed(1, templates, 2) + truth
    labels[1::3] = torch.nan
    return x, labels


def concept_of(x, erase):
    _, template, choice = (grid.flatten() for grid in torch.meshgrid(*map(torch.arange, x.shape[:3]), indexing="ij"))
    return {("choice",): choice, ("template",): template}.get(erase, 2 * template + choice)


def reference_eraser(x, erase):
    one_hot = torch.nn.functional.one_hot(concept_of(x, erase)).double()
    return LeaceEraser.fit(x.flatten(0, 2).double(), one_hot, constrain_cov_trace=False, svd_tol=1e-6)


@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
@pytest.mark.parametrize(("templates", "size"), [(1, SIZE), (3, SIZE), (2, 6)])
def test_the_direction_is_the_top_eigenvector_of_the_equations(weights, templates, size):
    x, labels = random_data(templates=templates, size=size)
    direction = VincsFitter(size, **named(weights), erase=()).update(x, labels).direction()
    assert float(direction.norm()) == pytest.approx(1)
    assert abs(cosine(direction, top_eigenvector(vincs_matrix(vincs_terms(x, labels), weights)))) > 0.999999


def test_the_top_eigenvalue_is_the_most_positive_and_not_the_largest():
    x, labels = random_data()
    values, vectors = np.linalg.eigh(vincs_matrix(vincs_terms(x, labels), (1, 9, 2, 0.1)))
    assert -values[0] > values[-1] > 0
    direction = VincsFitter(SIZE, **named((1, 9, 2, 0.1)), erase=()).update(x, labels).direction()
    assert abs(cosine(direction, vectors[:, -1])) > 0.9999


def test_crc_and_difference_in_means_are_special_cases():
    x, labels = random_data()
    fitter, gaps = VincsFitter(SIZE, erase=()).update(x, labels), (x[:, :, 1] - x[:, :, 0]).mean(dim=1)
    assert abs(cosine(fitter.direction(**named((1, 0, 1, 0))), np.linalg.svd(gaps - gaps.mean(dim=0))[2][0])) > 0.9999
    assert cosine(fitter.direction(**named((0, 0, 0, 1))), gaps[labels == 1].sum(0) - gaps[labels == 0].sum(0)) > 0.9999
    assert torch.equal(fitter.direction(), VincsFitter(SIZE, erase=()).update(x, labels).direction())


@pytest.mark.parametrize("erase", ERASURES)
@pytest.mark.parametrize("examples", [60, 5])  # with 5, there are fewer rows than dimensions
def test_erasure_agrees_with_concept_erasure(erase, examples):
    x, labels = random_data(examples=examples)
    fitter, erased = VincsFitter(SIZE, erase=erase).update(x, labels), reference_eraser(x, erase)(x)
    torch.testing.assert_close(fitter.eraser(x), erased, atol=1e-6, rtol=0)
    expected = top_eigenvector(vincs_matrix(vincs_terms(erased, labels), (1, 2, 1, 256)))
    assert abs(cosine(fitter.direction(), expected)) > 0.9999


@pytest.mark.parametrize("erase", ERASURES)
def test_a_classifier_reads_the_concept_before_erasure_and_not_after(erase):
    x, _ = random_data(examples=200)
    concept, eraser = concept_of(x, erase), VincsFitter(SIZE, erase=erase).update(x).eraser
    rows = x.flatten(0, 2)
    assert LogisticRegression(max_iter=1000).fit(rows, concept).score(rows, concept) > 0.9
    assert np.abs(LogisticRegression().fit(eraser(rows), concept).coef_).max() < 1e-6


def test_real_activations_with_a_huge_mean_and_huge_coordinates_stay_accurate():
    x, labels = random_data()
    x[..., :2] *= 300
    x = (x + 3e4).float()
    fitter = VincsFitter(SIZE)
    for part, part_labels in zip(x.split(7), labels.split(7), strict=True):
        fitter.update(part, part_labels)
    erased = reference_eraser(x, ERASURES[2])(x.double())
    for weights in [(1, 0.5, 1, 4), (1, 9, 2, 0.1)]:
        expected = top_eigenvector(vincs_matrix(vincs_terms(erased, labels), weights))
        assert abs(cosine(fitter.direction(**named(weights)), expected)) > 0.9999


@pytest.mark.heavy
def test_matrices_wider_than_one_panel_are_right():
    x, labels = random_data(examples=12, templates=2, size=600)
    expected = top_eigenvector(vincs_matrix(vincs_terms(x, labels), (2, 0.5, 1, 1)))
    fitter = VincsFitter(600, **named((2, 0.5, 1, 1)), erase=()).update(x[:5], labels[:5]).update(x[5:], labels[5:])
    assert abs(cosine(fitter.direction(), expected)) > 0.9999


@given(
    seed=st.integers(0, 1000),
    cuts=st.lists(st.integers(0, 30), max_size=4).map(sorted),
    templates=st.integers(1, 3),
    ema=st.sampled_from([None, 0.95]),
)
def test_streamed_merged_shuffled_and_one_shot_fits_agree(seed, cuts, templates, ema):
    x, labels = random_data(seed, examples=30, templates=templates, size=12)
    streamed, merged = VincsFitter(12, ema=ema), VincsFitter(12, ema=ema)
    for part, part_labels in zip(x.tensor_split(cuts), labels.tensor_split(cuts), strict=True):
        streamed.update(part, part_labels)
        merged.merge(VincsFitter(12, ema=ema).update(part, part_labels))
    order = torch.randperm(30) if ema is None else torch.arange(30)
    expected = VincsFitter(12, ema=ema).update(x, labels).direction()
    for fitter in (streamed, merged, VincsFitter(12, ema=ema).update(x[order], labels[order])):
        torch.testing.assert_close(fitter.direction(), expected, atol=1e-5, rtol=0)


def test_a_moving_average_weights_each_example_by_its_age():
    x, _ = random_data(templates=1)
    weighted = np.cov((x[:, 0, 1] - x[:, 0, 0]).T, aweights=0.9 ** np.arange(59, -1, -1))
    direction = VincsFitter(SIZE, ema=0.9, erase=()).update(x).direction()
    assert abs(cosine(direction, top_eigenvector(weighted))) > 0.9999


def test_a_moving_average_follows_a_drifting_direction():
    torch.manual_seed(0)
    moving, fixed = VincsFitter(SIZE, ema=0.98), VincsFitter(SIZE)
    for angle in torch.linspace(0, torch.pi / 2, 20):
        truth = torch.nn.functional.pad(torch.stack([angle.cos(), angle.sin()]), (0, SIZE - 2))
        x = torch.randn(50, 1, 1, 1) * torch.tensor([-3.0, 3.0])[:, None] * truth + 0.3 * torch.randn(50, 2, 2, SIZE)
        assert abs(cosine(moving.update(x).direction(), truth)) > 0.98
        fixed.update(x)
    assert abs(cosine(fixed.direction(), truth)) < 0.8


def planted(examples=400, templates=4):
    """Truth on axis 0, beside louder distractors: a topic, a wording effect, and the choice itself."""
    torch.manual_seed(0)
    labels = torch.randint(2, (examples,)).double()
    x, sides = 0.3 * torch.randn(examples, templates, 2, SIZE), torch.tensor([-1.0, 1.0])
    x[..., 0] += (2 * labels - 1)[:, None, None] * sides
    x[..., 1] += 5 * torch.randn(examples, 1, 1)
    x[..., 2] += 3 * torch.randn(examples, templates, 1) * sides
    x[..., 3] += 20 * sides
    return x, labels


def test_a_planted_direction_is_found_beside_louder_distractors():
    x, labels = planted()
    unlabelled = VincsFitter(SIZE).update(x)
    assert abs(unlabelled.direction()[0]) > 0.98
    assert VincsFitter(SIZE).update(x, labels).direction()[0] > 0.98
    # Each term earns its place: without it a distractor wins.
    assert abs(unlabelled.direction(covariance=0)[1]) > 0.9
    assert abs(unlabelled.direction(invariance=0)[2]) > 0.9


@pytest.mark.parametrize("departure", ["adds C", "V from the negative half", "shifted labels", "last template"])
def test_each_departure_of_the_published_code_is_told_from_the_equations(departure):
    x, labels = random_data()
    weights = (1, 0.5, 1, 0.5)  # so that no term drowns the others
    direction = VincsFitter(SIZE, **named(weights), erase=()).update(x, labels).direction()
    terms = list(vincs_terms(x, labels))
    if departure == "adds C":
        terms[2] = -terms[2]
    elif departure == "V from the negative half":
        terms[0] = np.cov(x[:, :, 0].mean(dim=1).T)
    elif departure == "shifted labels":
        terms = vincs_terms(x, labels.roll(1))
    else:
        terms = vincs_terms(x[:, -1:].expand_as(x), labels)
    assert abs(cosine(direction, top_eigenvector(vincs_matrix(terms, weights)))) < 0.999


def test_an_erased_direction_is_never_the_answer():
    x, _ = random_data(examples=300)
    fitter = VincsFitter(SIZE, variance=1e-6, invariance=1, covariance=0).update(x)
    assert fitter.eraser.pull_back(fitter.direction().double()).norm() > 0.9


def test_a_stalled_lanczos_falls_back_on_the_dense_solver(monkeypatch):
    fitter = VincsFitter(SIZE).update(*random_data())
    expected = fitter.direction()

    def stall(*args, **kwargs):
        raise scipy.sparse.linalg.ArpackNoConvergence("stalled", [], [])

    monkeypatch.setattr(scipy.sparse.linalg, "eigsh", stall)
    assert cosine(fitter.direction(), expected) > 0.999999


X = random_data(examples=4, size=3)[0]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: VincsFitter(3, invariance=-1), "invariance must be finite and not negative"),
        (lambda: VincsFitter(3, variance=0, covariance=0, supervision=0), "Invariance alone"),
        (lambda: VincsFitter(3, erase=["label"]), "subset of"),
        (lambda: VincsFitter(3, ema=0), "retention"),
        (lambda: VincsFitter(4).update(X), r"not \[examples, templates, 2, 4\]"),
        (lambda: VincsFitter(3).update(X / 0), "NaN or infinity"),
        (lambda: VincsFitter(3).update(X, [0, 1, -1, 0]), "could mean false or unknown"),
        (lambda: VincsFitter(3).update(X).update(X[:, :2]), "2 templates, but earlier data had 3"),
        (lambda: VincsFitter(3).update(X[:1]).direction(), "Too few examples"),
        (lambda: VincsFitter(3).update(X, [1, 1, None, 1]).direction(), "one class only"),
        (lambda: VincsFitter(3).update(X).direction(variance=0, covariance=0), "needs labels"),
        (lambda: VincsFitter(3).update(X * 0).direction(), "same for every example"),
        (lambda: VincsFitter(3).merge(VincsFitter(4)), "same hidden_size"),
    ],
)
def test_bad_input_is_named(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def grouped_data():
    """Three groups, each with offsets of its own, and the same data with each group's cells centred."""
    (x, labels), groups = random_data(), torch.arange(60) % 7 % 3
    x = x + 5 * torch.randn(3, 3, 2, SIZE, dtype=torch.float64)[groups]
    means = torch.stack([x[groups == group].mean(dim=0) for group in range(3)])
    return x, labels, groups, x - means[groups]


def test_groups_are_erased_as_concept_erasure_does_it():
    x, labels, groups, _ = grouped_data()
    one_hot = torch.nn.functional.one_hot(6 * groups.repeat_interleave(6) + concept_of(x, ERASURES[2])).double()
    erased = LeaceEraser.fit(x.flatten(0, 2), one_hot, constrain_cov_trace=False, svd_tol=1e-6)(x)
    fitter = VincsFitter(SIZE).update(x, groups=groups)
    torch.testing.assert_close(fitter.eraser(x), erased, atol=1e-6, rtol=0)
    assert (
        abs(cosine(fitter.direction(), top_eigenvector(vincs_matrix(vincs_terms(erased, labels), (1, 2, 1, 0)))))
        > 0.999
    )


@pytest.mark.parametrize("ema", [None, 0.97])
def test_groups_stream_and_merge(ema):
    x, labels, groups, _ = grouped_data()
    first, second = (VincsFitter(SIZE, ema=ema, whiten=True) for _ in range(2))
    whole = VincsFitter(SIZE, ema=ema, whiten=True).update(x, labels, groups=groups)
    for fitter, rows in ((first, slice(2)), (first, slice(2, 25)), (second, slice(25, None))):
        fitter.update(x[rows], labels[rows], groups=groups[rows].tolist())
    assert cosine(first.merge(second).direction(), whole.direction()) > 0.999999


def test_whitening_solves_the_generalised_problem_among_directions_that_read_no_group():
    x, labels, groups, centred = grouped_data()
    x, centred = x[:, :1], centred[:, :1]
    common, contrast = (part.numpy() / 2 for part in (centred[:, 0].sum(dim=1), centred[:, 0].diff(dim=1)[:, 0]))
    noise, known = common.T @ common / 57, ~labels.isnan()
    gap = ((2 * labels - 1)[known] @ x[known, 0].diff(dim=1)[:, 0] / known.sum()).numpy()
    matrix = 2 * contrast.T @ contrast / 57 + 4 * float(known.double().mean()) * np.outer(gap, gap) / 2
    cells = (x - centred).flatten(0, 2).numpy()
    free = scipy.linalg.null_space(cells - cells.mean(axis=0), rcond=1e-9)
    noise += 0.3 * np.trace(noise) / SIZE * np.eye(SIZE)
    expected = free @ scipy.linalg.eigh(free.T @ matrix @ free, free.T @ noise @ free)[1][:, -1]
    assert abs(cosine(VincsFitter(SIZE, whiten=True).update(x, labels, groups=groups).direction(), expected)) > 0.99999


def test_groups_that_leave_nothing_are_refused():
    x, _ = random_data()
    for groups, cause in ((range(60), "just one example"), (torch.arange(60) // 2, "leaves no direction")):
        with pytest.raises(ValueError, match=cause):
            VincsFitter(SIZE).update(x, groups=groups).direction()
