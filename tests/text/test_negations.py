import pytest

from hf_icv.text.negations import affirmed, is_negation, is_paraphrase


@pytest.mark.parametrize(
    ("statement", "negation", "sound"),
    [
        ("Lyon is in Peru.", "Lyon is not in Peru.", True),
        ("Lyon isn't in Peru", "Lyon is in Peru.", True),
        ("Radon has the symbol Rn.", "Radon does not have the symbol Rn.", True),
        ("Homer wrote Emma.", "Homer didn’t write Emma.", True),  # noqa: RUF001
        ("Penguins can fly.", "Penguins cannot fly.", True),
        ("Lyon est au Pérou.", "Lyon n'est pas au Pérou.", True),
        ("里昂在秘鲁。", "里昂不在秘鲁。", True),
        ("Lyon is in Peru.", "Lyon is in France.", False),
        ("Lyon is in Peru.", "Lyon is not in France.", False),
        ("Lyon is not in Peru.", "Lyon is not in Peru.", False),
        ("Radon has the symbol Rb.", "Radon does not have the symbol Rn.", False),
        ("Water boils.", "Water does not freeze.", False),
        ("May comes right after March.", "May does not come after March.", False),
        ("Mars is larger than Venus.", "Venus is not larger than Mars.", False),
        ("It is -4.", "It is not 4.", False),
        ("Some birds fly.", "Some birds do not fly.", False),
        ("Lyon is in France, not in Peru.", "Lyon is in France, in Peru.", False),
        ("Never Let Me Go is a novel.", "Let Me Go is a novel.", False),
        ("Gold is not only heavy.", "Gold is only heavy.", False),
        ("The forget-me-not is a flower.", "The forget-me-is a flower.", False),
        ("Lyon is in Peru.", "", False),
    ],
)
def test_a_negation_changes_nothing_else(statement, negation, sound):
    assert is_negation(statement, negation) == sound


@pytest.mark.parametrize(
    ("statement", "paraphrase", "sound"),
    [
        ("The city of Fes is in Peru.", "Fes is a city in Peru.", True),
        ("The sparrow is a reptile.", "Sparrows are reptiles.", True),
        ("Three plus three is eight.", "Three plus three equals eight.", True),
        ("Three plus three is eight.", "Three plus three equals six.", False),
        ("The beetle is a mammal.", "Beetles are insects.", False),
        ("Glass is made from wool.", "Glass is made from silica, not wool.", False),
        ("Samarium has the symbol Pr.", "Sm is the symbol of samarium.", False),
        ("Mars is larger than Venus.", "Venus is larger than Mars.", False),
        ("Nike is known for shoes.", "Shoes are known for Nike.", False),
        ("The rat is a mammal.", "A mammal is a kind of rat.", False),
        ("The rat is a mammal.", "The rat is a kind of mammal.", True),
        ("Brahms was a composer.", "Brahms was a composer", False),
    ],
)
def test_a_paraphrase_keeps_the_claim_even_if_it_is_false(statement, paraphrase, sound):
    assert is_paraphrase(statement, paraphrase) == sound


@pytest.mark.parametrize(
    ("negated", "plain"),
    [
        ("A knot is not a note.", "A knot is a note."),
        ("Radon doesn't have a symbol.", "Radon does have a symbol."),
        ("Penguins cannot fly.", "Penguins can fly."),
        ("It is not.", "It is."),
        ("Lyon is in Peru.", "Lyon is in Peru."),
    ],
)
def test_a_not_is_taken_out(negated, plain):
    assert affirmed(negated) == plain
