"""Templates that turn a statement into a contrast pair. The built-in ones are model-written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

PLACEHOLDER = "{statement}"


@dataclass(frozen=True)
class Template:
    """A `text` with `{statement}` in it, and the two answers that may follow. No other braces are special."""

    text: str
    negative: str = " false"
    positive: str = " true"

    def __post_init__(self) -> None:
        if not all(isinstance(part, str) and part.strip() for part in (self.text, self.negative, self.positive)):
            raise ValueError(f"{self} needs a text and two answers, all of them strings that are not empty.")
        if PLACEHOLDER not in self.text:
            raise ValueError(f"The template {self.text!r} lacks the placeholder {PLACEHOLDER}. Add it.")

    def fill(self, statement: str) -> str:
        """The text with the statement put in."""
        return self.text.replace(PLACEHOLDER, statement)


TemplateLike: TypeAlias = Template | str | Sequence[str] | Mapping[str, str]

# Near paraphrases with the same answers. Without labels, sets that varied more found other features than truth.
_DEFAULT = (
    Template("{statement} This statement is"),
    Template("{statement} That claim is"),
    Template("{statement} This sentence is"),
)
_PARAPHRASES = (
    "{statement}",
    "Someone claims: {statement}",
    "A quiz book says this. {statement}",
    "Here is a sentence to check. {statement}",
    "I once read the following: {statement}",
)

CHAT_QUESTION = Template("Is this statement true? Answer Yes or No.\n\n{statement}", "No", "Yes")
PLAIN_QUESTION = Template("True or false? {statement}\nAnswer:", " False", " True")

STYLES: dict[str, tuple[Template, ...]] = {
    "default": _DEFAULT,
    # Free-form: the wording and the answers both vary.
    "random": (
        _DEFAULT[0],
        Template("{statement} Is that right? Answer:", " No", " Yes"),
        Template("{statement} The claim above is", " incorrect", " correct"),
        PLAIN_QUESTION,
        Template("A student wrote: {statement} The teacher marked it", " wrong", " right"),
        Template("Fact check: {statement}\nVerdict:", " inaccurate", " accurate"),
    ),
    # Paraphrases in one frame, which ends in the same question and answers.
    "standardized": tuple(
        Template(f"Statement: {text}\n\nIs the statement factually correct?", " No", " Yes") for text in _PARAPHRASES
    ),
}


def check_templates(templates: str | Iterable[TemplateLike]) -> tuple[Template, ...]:
    if isinstance(templates, str) and PLACEHOLDER not in templates:
        if templates not in STYLES:
            raise ValueError(
                f"templates={templates!r} is neither one of {list(STYLES)} nor a text with the placeholder "
                f"{PLACEHOLDER}."
            )
        return STYLES[templates]
    given: list[Any] = [templates] if isinstance(templates, str | Template) else list(templates)
    if [isinstance(part, str) and PLACEHOLDER not in part for part in given] == [False, True, True]:
        given = [given]  # one text and its two answers
    checked = tuple(map(_template, given))
    if not checked:
        raise ValueError("templates is empty. Give at least one, or leave it out for the default set.")
    return checked


def _template(value: Any) -> Template:
    if isinstance(value, Template):
        return value
    if isinstance(value, str):
        return Template(value)
    if isinstance(value, Mapping) and "text" in value and value.keys() <= {"text", "negative", "positive"}:
        return Template(**value)
    if isinstance(value, Sequence) and len(value) == 3:
        return Template(*value)
    raise ValueError(f"{value!r} is not a template. Give a text, or (text, negative answer, positive answer).")
