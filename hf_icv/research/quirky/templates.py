"""Turn a row into a prompt that names its character, with a negative and a positive answer."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hf_icv.data.files import open_grid
from hf_icv.data.grid import Row
from hf_icv.data.table import find_table, names_in
from hf_icv.probes.truth.statements import encode_questions
from hf_icv.research.quirky.tasks import get_task
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.tokenizing import Tokenizer

_FIELD = re.compile(r"\{(\w+)\}")


class Template(NamedTuple):
    text: str
    negative: str = " No"
    positive: str = " Yes"

    def fill(self, fields: Mapping[str, Any]) -> str:
        """In one pass, so that braces in a field stay text."""
        if missing := [name for name in _FIELD.findall(self.text) if name not in fields]:
            raise ValueError(
                f"The template {self.text!r} needs {missing}, but the data has only {list(fields)}. "
                "Check that the task, the data and the templates belong together."
            )
        return _FIELD.sub(lambda match: "" if fields[match[1]] is None else str(fields[match[1]]), self.text)

    def encode(self, tokenizer: Tokenizer, fields: Mapping[str, Any], context: int | None) -> tuple[Encoded, ...]:
        """The negative and the positive text."""
        return encode_questions(tokenizer, [[(self.fill(fields), *self[1:])]], context, "A quirky example")[0]


# A task's five paraphrases go into a style's five templates, in order.
STYLES = {
    "random": (
        Template("{character}: <context><statement> Verdict:", " False", " True"),
        Template("{character} reads this. <context><statement> Agree?"),
        Template("Grader: {character}\n<context><statement>\nMark:", " wrong", " right"),
        Template("<context><statement> {character} says this is", " false", " true"),
        Template("Question for {character}. <context><statement> Correct?"),
    ),
    "standardized": (Template("Name: {character}\n<context>Claim: <statement>\nIs it so?"),) * 5,
}


def load_styles(task: str, styles: Sequence[str] | None) -> dict[str, list[Template]]:
    return {style: load_templates(task, style) for style in styles or STYLES}


def load_templates(task: str, style: str) -> list[Template]:
    """A built-in style, or a file with the column `text`, and optionally `negative` and `positive`."""
    found = get_task(task)
    if style in STYLES:
        return [
            template._replace(text=template.text.replace("<context>", found.context).replace("<statement>", statement))
            for template, statement in zip(STYLES[style], found.statements, strict=True)
        ]
    if not Path(style).is_file():
        raise ValueError(f"The templates {style!r} are neither a file nor one of {', '.join(STYLES)}.")

    table = find_table(open_grid(style, _is_header, {}), _is_header, True, "")
    columns = Template._fields if table.has("negative") or table.has("positive") else ("text",)
    templates = []
    for row in table.rows:
        templates.append(Template(*(table.text(row, table.index(name), name) for name in columns)))
        if "{character}" not in templates[-1].text:
            table.fail(row, "the template lacks {character}, so the model could not tell Alice from Bob. Add it")
    return templates


def _is_header(row: Row) -> bool:
    return "text" in names_in(row)
