"""The tab in which a visitor makes adapters, and finds those that they have made."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import gradio as gr

from hf_icv.model.generator import SteeredGenerator
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.browser import HOLD_BACK_LARGE_TEXTS, Values, keep_in_browser, script, text_of
from hf_icv.serve.playground.collection import Made
from hf_icv.serve.playground.controls import Controls
from hf_icv.serve.playground.file_form import FileForm
from hf_icv.serve.playground.fit import Fit
from hf_icv.serve.playground.markup import first_sights, mistake, paragraph
from hf_icv.serve.playground.pairs import HEADINGS, NAMES
from hf_icv.serve.playground.visitors import Visitor, Visitors
from hf_icv.serve.playground.workshop import MOST_PAIRS, Workshop

Maker = Callable[[], SteeredGenerator]

_REFRESH_SECONDS = 0.3
_WAIT = (
    "Start from an instruction, a table or a file. It takes ten minutes or more without a GPU. You can chat, or close "
    "the page, meanwhile."
)
_INSTRUCTION = "Say how the model should answer. It practises with that in its prompt, and then does so without it."
_TABLE = (
    "Show a reply as it is, and as you want it. Type the rows, or paste them from a spreadsheet. A dozen work well. "
    "The questions may all be left out."
)
_EMPTY_TABLE = "<table><caption></caption><thead><tr><th></th>{}</tr></thead><tbody></tbody></table>".format(
    "".join(f'<th scope="col" data-names="{",".join(NAMES[at])}">{title}</th>' for at, title in enumerate(HEADINGS))
)
_FILE = f"A spreadsheet or a JSON file of up to {MOST_PAIRS} rows and 1 MiB."
_READY = (
    "Your adapter “{name}” is ready, and has a slider in the chat. To use it elsewhere, download and unzip it, and "
    "run: hf-icv chat {name}"
)
_WEAK = "Your adapter “{name}” has probably not learnt what you wanted. It has a slider in the chat all the same."
_LOOK = "See for yourself whether it has the style that you wanted."
_FAILING = "This adapter will probably not learn what you want, so you may as well cancel it."
_ADVICE = (
    "Ask for one simple change that shows in every reply, or give a dozen pairs that differ in that alone. "
    "If pairs have failed, tick “Be quick”, which learns from them directly."
)


class MakeTab:
    def __init__(
        self, catalog: Catalog, workshop: Workshop, visitors: Visitors, controls: Controls, tabs: gr.Tabs
    ) -> None:
        self._workshop, self._collection = workshop, workshop.collection
        self._visitors, self._controls, self._tabs = visitors, controls, tabs
        gr.HTML(paragraph(_WAIT, "lead"))
        self._name = gr.Textbox(label="Name of the new adapter", placeholder="Optional", max_lines=1)
        with gr.Tab("Instruction", id="instruction", visible=catalog.chats):
            self._instruction = gr.Textbox(label="Instruction", info=_INSTRUCTION, placeholder="Talk like a pirate.")
            by_instruction = gr.Button("Make it from the instruction", variant="primary")
        with gr.Tab("Table", id="table"):
            gr.HTML(paragraph(_TABLE))
            self._table = gr.HTML("[]", html_template=_EMPTY_TABLE, js_on_load=script("table.js"), elem_id="pairs")
            self._quick_table, by_table = _quick_and_start("table")
        with gr.Tab("File", id="file"):
            gr.HTML(paragraph(_FILE))
            self._file = FileForm(visitors)
            self._quick_file, by_file = _quick_and_start("file")
        self._refusal = gr.HTML(elem_id="refusal")
        self._status = gr.HTML(elem_id="status")
        self._cancel = gr.Button("Cancel", variant="stop", visible=False)
        with gr.Column(visible=False) as self._shelf:
            self._chosen = gr.Radio(label="Your adapters", interactive=True)
            with gr.Row():
                try_it = gr.Button("Try it", variant="primary")
                self._download = gr.DownloadButton("Download it")
                delete = gr.Button("Delete it")

        self._outputs = [self._refusal, self._status, self._cancel, self._shelf, self._chosen, self._download]
        self._outputs += [tabs, *controls.outputs]
        self._start_on(by_instruction, self._from_instruction, self._instruction)
        self._start_on(by_table, self._from_table, self._table, self._quick_table)
        self._start_on(by_file, self._from_file, *self._file.inputs, self._quick_file)
        self._cancel.click(self._cancel_fit)
        on = partial(gr.on, inputs=self._chosen, outputs=self._outputs, preprocess=False, show_progress="hidden")
        on(self._chosen.input, self._choose)
        on(try_it.click, self._try)
        on(delete.click, self._delete, js="name => confirm(`Delete ${name} for good?`) ? name : null")

    def resume_on(self, page: gr.Blocks) -> None:
        """Show a page that loads the visitor's adapters, and then their fit."""
        ticks = {"quick.table": self._quick_table, "quick.file": self._quick_file}
        keep_in_browser(page, {"name": self._name, "instruction": self._instruction, **ticks})
        self._file.resume_on(page)
        listed = page.load(self._offer, outputs=self._outputs, show_progress="hidden")
        listed.then(self._resume, outputs=self._outputs, show_progress="hidden")

    async def _offer(self, request: gr.Request) -> Values:
        visitor = self._visitors.of(request)
        return self._listed(visitor) | self._controls.offer(visitor)

    async def _resume(self, request: gr.Request) -> AsyncIterator[Values]:
        visitor = self._visitors.of(request)
        if (fit := visitor.fit) is None or fit.seen:
            yield {self._status: "" if fit is None else _status(fit)}
        else:
            async for update in self._follow(visitor, fit):
                yield update

    def _from_instruction(self, values: Values) -> Maker:
        return partial(self._workshop.from_instruction, text_of(values[self._instruction], "The instruction"))

    def _from_table(self, values: Values) -> Maker:
        rows = json.loads(text_of(values[self._table], "The table"))
        return partial(self._workshop.from_table, rows, values[self._quick_table])

    def _from_file(self, values: Values) -> Maker:
        return partial(self._workshop.from_file, self._file.chosen(values), values[self._quick_file])

    def _start_on(self, button: gr.Button, read: Callable[[Values], Maker], *fields: Any) -> None:
        async def make(values: Values, request: gr.Request) -> AsyncIterator[Values]:
            visitor = self._visitors.of(request)
            try:
                made = self._collection.new(visitor.id, text_of(values[self._name], "The name"))
                visitor.fit = fit = self._workshop.start(made, read(values))
            except Refusal as refusal:
                yield {self._refusal: mistake(refusal)}
                return
            async for update in self._follow(visitor, fit):
                yield update

        options: dict[str, Any] = {"preprocess": False, "show_progress": "hidden", "trigger_mode": "multiple"}
        button.click(make, {self._name, *fields}, self._outputs, js=HOLD_BACK_LARGE_TEXTS, **options)

    async def _follow(self, visitor: Visitor, fit: Fit) -> AsyncIterator[Values]:
        yield {self._refusal: ""}
        while not fit.ended:
            # Each time, since Gradio loses a `gr.update` when the next step arrives before it has been applied.
            yield {self._status: _status(fit), self._cancel: gr.update(visible=True)}
            await asyncio.sleep(_REFRESH_SECONDS)
        outcome = {self._refusal: "", self._status: _status(fit), self._cancel: gr.update(visible=False)}
        if fit.made:
            outcome |= self._listed(visitor) | self._controls.only(visitor, fit.name)
        yield outcome
        fit.seen = True

    def _listed(self, visitor: Visitor) -> Values:
        """Their adapters, with the newest chosen."""
        adapters = self._collection.of(visitor.id)
        if not adapters:
            return {self._shelf: gr.update(visible=False)}
        return {
            self._shelf: gr.update(visible=True),
            self._chosen: gr.update(choices=[made.name for made in adapters], value=adapters[-1].name),
            self._download: self._collection.archive(adapters[-1]),
        }

    def _find(self, name: str | None, request: gr.Request) -> Made | None:
        return next((made for made in self._collection.of(self._visitors.of(request).id) if made.name == name), None)

    async def _choose(self, name: str, request: gr.Request) -> Values:
        made = self._find(name, request)
        return {self._download: made and self._collection.archive(made)}

    async def _try(self, name: str, request: gr.Request) -> Values:
        return self._controls.only(self._visitors.of(request), name) | {self._tabs: gr.Tabs(selected="chat")}

    async def _delete(self, name: str | None, request: gr.Request) -> Values:
        if (made := self._find(name, request)) is None:
            return {self._refusal: ""}
        self._collection.delete(made)
        visitor = self._visitors.of(request)
        shown = self._listed(visitor) | self._controls.offer(visitor)
        if visitor.fit is not None and visitor.fit.ended:
            visitor.fit, shown[self._status] = None, ""
        return shown

    async def _cancel_fit(self, request: gr.Request) -> None:
        if (fit := self._visitors.of(request).fit) is not None:
            fit.cancelled = True


def _status(fit: Fit) -> str:
    if fit.error is not None:
        return mistake(fit.error)
    if fit.cancelled and not fit.ended:
        return paragraph("Cancelling …", "lead")
    if not fit.ended:
        bar = f'<progress aria-label="The whole fit" value="{fit.share:.3f}"></progress>'
        minutes, seconds = divmod(int(time.monotonic() - fit.began), 60)
        line = f"Making “{fit.name}”: {fit.share:.0%} after {minutes}:{seconds:02}. {fit.stage} …"
        return paragraph(line, "lead") + bar + _doubts(fit, _FAILING)
    if not fit.made:
        return paragraph("Cancelled. Nothing has changed.", "lead")
    outcome = _doubts(fit, _WEAK.format(name=fit.name)) or paragraph(_READY.format(name=fit.name), "lead")
    return outcome + paragraph(f"{fit.verdict} {_LOOK}".strip(), "lead") + first_sights(fit.sights)


def _doubts(fit: Fit, opening: str) -> str:
    return mistake("\n\n".join([opening, *fit.doubts, _ADVICE])) if fit.doubts else ""


def _quick_and_start(source: str) -> tuple[gr.Checkbox, gr.Button]:
    quick = gr.Checkbox(label="Be quick", info="Much faster, but the adapter is rougher and loses more answers.")
    return quick, gr.Button(f"Make it from the {source}", variant="primary")
