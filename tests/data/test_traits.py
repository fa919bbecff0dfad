import json

import pytest

from hf_icv import read_pairs, read_trait

TRAIT = {
    "instruction": [{"pos": "Be warm.", "neg": "Be cold."}, {"pos": "Sé amable.", "neg": "Sé seco."}],
    "questions": ["What now?"],
    "eval_prompt": "Rate {answer}",
}


@pytest.fixture
def saved(tmp_path):
    def save(encoding="utf-8", indent=1, **changes):
        (file := tmp_path / "trait.json").write_text(
            json.dumps(TRAIT | changes, indent=indent, ensure_ascii=False), encoding
        )
        return file

    return save


@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 2), ("utf-16", 1)])
def test_a_trait_file_gives_its_wordings_and_questions(saved, encoding, indent):
    expected = (["Be warm.", "Sé amable."], ["Be cold.", "Sé seco."], ["What now?"])
    assert read_trait(saved(encoding, indent)) == expected


def test_a_role_has_no_opposite(saved):
    assert read_trait(saved(instruction=[{"pos": "Be a poet."}], questions=[])) == (["Be a poet."], None, None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"instruction": [{"pos": "A", "neg": "B"}, {"pos": "C"}]}, '"neg" instruction 2'),
        ({"instruction": [{"pos": "A", "negative": "B"}]}, "has 'negative'"),
        ({"instruction": "Be warm."}, "not a trait file"),
        ({"questions": "Why?"}, "must be a list"),
        ({"questions": ["Why?", 3]}, "question 2"),
        ({"prompts": ["Why?"]}, "list 'prompts'"),
    ],
)
def test_nothing_in_a_trait_file_is_dropped_unsaid(saved, changes, cause):
    with pytest.raises(ValueError, match=cause):
        read_trait(saved(**changes))


def test_a_trait_file_is_not_read_as_pairs(saved):
    with pytest.raises(ValueError, match="is a trait file"):
        read_pairs(saved(), source="neg", target="pos")
