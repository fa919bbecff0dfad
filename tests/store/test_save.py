import itertools
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_icv import SteeredModelForCausalLM
from hf_icv.store.card import as_text
from tests.support.tiny import make_vector, steer

HOSTILE = "<script>x</script> | [a](b) ![c](d) `e` *f* $g$ {{ 7*7 }} &amp; \\\n---\n# h\nlicense: no <!-- -->"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def which(model, folder):
    loaded = SteeredModelForCausalLM.from_pretrained(model, folder)
    version = int(loaded.steering_config["default"].strength)
    assert loaded.steering_vector["default"] == make_vector(version), "one's config with the other's weights"
    return version


def test_a_save_that_dies_at_any_point_leaves_one_adapter_whole(saved_model, tmp_path, monkeypatch):
    folder, replace, snapshots = tmp_path / "adapter", Path.replace, []
    steer(saved_model, 1, strength=1).save_pretrained(folder)

    def snapshot_then_replace(self, target):
        snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))  # what a kill would leave
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_then_replace)
        steer(saved_model, 2, strength=2).save_pretrained(folder)
    assert [which(saved_model, state) for state in [*snapshots, folder]] == [1, 1, 2, 2, 2, 2]

    for state in snapshots:
        steer(saved_model, 3, strength=3).save_pretrained(state)
        assert [path.name for path in state.glob("*.safetensors")] == ["steering.safetensors"]


@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupted_save_leaves_nothing_behind(saved_model, tmp_path, monkeypatch, failing):
    steer(saved_model).save_pretrained(tmp_path / "old")
    before = contents(tmp_path / "old")
    for name in ("old", "new"):

        def fsync(descriptor, calls=itertools.count()):  # noqa: B008
            if next(calls) == failing:
                raise KeyboardInterrupt

        monkeypatch.setattr("os.fsync", fsync)
        with pytest.raises(KeyboardInterrupt):
            steer(saved_model, 1).save_pretrained(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"model_type": "llama"}', "Refusing to overwrite config.json.*a model"),
        ("config.json", '{"model_type": "hf_icv", "kind": "probe"}', "kind 'probe'"),
        ("config.json", '{"model_type": "hf_icv", "kind": "steering", "format_version": 9}', "newer"),
        ("config.json", "my notes", "not valid JSON"),
        ("adapter_config.json", "{}", "PEFT adapter"),
    ],
)
def test_what_is_not_ours_is_not_overwritten(saved_model, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises((FileExistsError, ValueError), match=message):
        steer(saved_model).save_pretrained(tmp_path)
    assert contents(tmp_path) == {name: text.encode()}


def test_the_readme_keeps_what_a_user_wrote(saved_model, tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text("---\nlicense: mit\ntags: [mine]\n---\nWords above.\n")
    steer(saved_model, strength=7).save_pretrained(tmp_path)
    readme.write_text(readme.read_text() + "Words below.\n")
    steer(saved_model, strength=8).save_pretrained(tmp_path)
    once = readme.read_text()
    steer(saved_model, strength=8).save_pretrained(tmp_path)

    card = ModelCard.load(readme)
    assert readme.read_text() == once
    assert (card.data.license, card.data.library_name) == ("mit", "hf_icv")
    assert {"mine", "steering"} <= set(card.data.tags)
    assert once.index("Words above.") < once.index("strength 8") < once.index("Words below.")
    assert "strength 7" not in once


@pytest.mark.parametrize(
    "change", [(b"## Limits", b"My edit"), (b"---\n", b"---\n[My edit\n"), (b"## Use", b"My edit \xe9")]
)
def test_edits_inside_the_generated_part_survive(saved_model, tmp_path, change):
    readme = tmp_path / "README.md"
    steer(saved_model).save_pretrained(tmp_path)
    readme.write_bytes(readme.read_bytes().replace(*change, 1))
    for _ in range(2):
        steer(saved_model).save_pretrained(tmp_path)
    assert readme.read_bytes().count(change[1].removeprefix(b"---\n")) == 1


def test_text_stays_text_in_markdown():
    (token,) = MarkdownIt("commonmark").enable("table").parse(f"| a |\n|---|\n| {as_text(HOSTILE)} |")[-5].children
    assert (token.type, token.content) == ("text", HOSTILE.replace("\n", " "))


def test_a_card_shows_no_local_path_and_no_injected_metadata(saved_model, base_folder, tmp_path):
    steer(saved_model).save_pretrained(tmp_path / "local")
    assert str(base_folder) not in (tmp_path / "local/README.md").read_text()

    steer(saved_model, base_model_name_or_path="org/name", base_revision=HOSTILE).save_pretrained(tmp_path / "named")
    text = (tmp_path / "named/README.md").read_text()
    metadata = yaml.safe_load(text.split("---\n")[1])
    assert (metadata["base_model"], metadata["base_model_relation"]) == ("org/name", "adapter")
    assert "license" not in metadata
    assert "<script>" not in text
