from hf_icv.text.copies import families
from tests.support.copies import VARIANTS, noise


def test_a_family_holds_variants_and_a_shared_template_makes_none():
    found = families(noise(0, VARIANTS)[0])
    assert found == [found[index - index % 6] for index in range(len(found))]
    assert len(set(found)) == 40
    assert len(set(families([f"The statement with the number {n} is right here." for n in range(60)]))) == 60
    assert families(["a", "A.", "?", "b"]) == [0, 0, 1, 2]
