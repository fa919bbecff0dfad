import pytest
import yaml

from hf_icv.store.card import Card, write_card

CARD = Card({"library_name": "hf_icv", "tags": ["hf_icv"]}, "# Card\n\nFirst part.\n\n```\na\n\nb\n```\n\nLast part.\n")
CODE = "```python\nx = 1\n\nx = 1\n```"


@pytest.mark.parametrize(
    "line",
    [
        "language: no",
        "language: [en, no]",
        "version: 1.10",
        "zip: 01234",
        "quoted: 'no'",
        "duration: 1:30",
        "date: 2026-01-05",
        "title: Café  # to be checked",
        "prompt: |\n  Two\n  lines",
        "tags:\n- no\n- 1.10",
    ],
)
def test_metadata_stays_as_it_was_spelt(line):
    once = write_card(CARD, f"---\n{line}\n---\n")
    assert f"---\n{line}\n" in once
    assert write_card(CARD, once) == once
    assert f"\n{line.split('  #')[0]}" in write_card(CARD, "", once)


def test_an_edit_inside_the_card_is_kept_without_a_second_card():
    earlier = write_card(Card(CARD.metadata, f"{CARD.body}\nAn old figure.\n"), "")
    again = write_card(CARD, earlier.replace("First part.", "First part, edited."))
    assert "An old figure." not in again
    assert [again.count(text) for text in ("First part, edited.", "# Card", "Last part.", "```")] == [1, 1, 1, 2]


def test_notes_that_are_pushed_again_follow_the_folder_and_spare_edits_on_the_hub():
    def folder(*paragraphs, version=1):
        return write_card(CARD, f"---\nlicense: mit\nversion: {version}\n---\n" + "\n\n".join(paragraphs))

    remote = write_card(CARD, "Written on the Hub.", folder("One.", "Twoo.", CODE, "Three."))
    remote = remote.replace("Three.", "Three, says the Hub.").replace("license: mit", "license: cc0-1.0")
    remote = write_card(CARD, remote)  # a push from Python, which has no folder
    changed = folder("One.", "Two.", CODE, "Three.", version=2)
    remote = write_card(CARD, remote, changed)

    _, front, text = remote.split("---\n")
    assert text.split("<!--")[0].strip() == f"One.\n\nTwo.\n\n{CODE}\n\nThree, says the Hub.\n\nWritten on the Hub."
    assert [yaml.safe_load(front)[key] for key in ("license", "version")] == ["cc0-1.0", 2]
    assert write_card(CARD, remote, changed) == remote


def test_another_folders_notes_and_a_repeated_paragraph_are_not_lost():
    remote = write_card(CARD, "", "Do not use it on medical text.")
    remote = write_card(CARD, remote, "Output:\n\nfoo")
    remote = write_card(CARD, remote, "Output:\n\nfoo\n\nOutput:\n\nbar")
    assert "Output:\n\nfoo\n\nOutput:\n\nbar\n\nDo not use it on medical text." in remote


def test_a_tag_removed_on_the_hub_stays_removed_and_a_task_set_there_stays():
    card = Card({"pipeline_tag": "text-generation"}, "Text\n")
    local = write_card(card, "---\ntags: [one, two]\n---\n")
    remote = write_card(card, "", local).replace("- one\n", "").replace("text-generation", "translation")
    assert yaml.safe_load(write_card(card, remote, local).split("---\n")[1]) == {
        "tags": ["two"],
        "pipeline_tag": "translation",
    }
