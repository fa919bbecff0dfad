"""`FileForm`: upload a file, see its first rows, and choose its sheet and its columns."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.browser import Values
from hf_icv.serve.playground.markup import first_rows, mistake
from hf_icv.serve.playground.pairs import HEADINGS, Columns, Upload, usual_columns
from hf_icv.serve.playground.visitors import Visitors

_NONE = ("None", 0)


class FileForm:
    def __init__(self, visitors: Visitors) -> None:
        self._visitors, self._upload = visitors, gr.State(None)
        self._file = gr.File(label="Pairs", height=140)
        with gr.Row():
            self._sheet = gr.Dropdown(label="Sheet", visible=False, interactive=True, filterable=False)
            self._has_headings = gr.Checkbox(True, label="The file has a row of headings")
        self._preview = gr.HTML(elem_id="preview")
        with gr.Row():
            self._columns = [
                gr.Dropdown([_NONE], label=f"Column for “{name}”", interactive=True, filterable=False)
                for name in HEADINGS
            ]
        self.inputs: set[Any] = {self._upload, *self._columns}
        self._outputs = [self._upload, self._sheet, self._preview, *self._columns]
        on = partial(gr.on, trigger_mode="always_last", show_progress="hidden")
        opened = [self._file, self._has_headings]
        on([self._file.upload, self._file.clear], self._open, opened, self._outputs)
        on([self._sheet.input, self._has_headings.input], self._open, [*opened, self._sheet], self._outputs)
        on([column.input for column in self._columns], self._remember, self.inputs, preprocess=False)

    def resume_on(self, page: gr.Blocks) -> None:
        """Show a page that loads the visitor's file, with what they chose in it."""
        page.load(self._resume, outputs=[self._file, self._has_headings, *self._outputs], show_progress="hidden")

    def chosen(self, values: Values) -> Upload:
        if (upload := values[self._upload]) is None:
            raise Refusal("Choose a file of pairs first.")
        chosen: Upload = replace(upload, columns=Columns(*(int(values[column] or 0) for column in self._columns)))
        return chosen

    async def _resume(self, request: gr.Request) -> Values:
        if (upload := self._visitors.of(request).upload) is None or not Path(upload.path).exists():  # after a day
            return {self._upload: gr.skip()}
        shown = await asyncio.to_thread(self._shown, upload)
        return shown | {self._file: upload.path, self._has_headings: upload.has_headings}

    async def _open(
        self, request: gr.Request, path: str | None, has_headings: bool, sheet: str | None = None
    ) -> Values:
        self._visitors.of(request).upload = upload = None if path is None else Upload(path, sheet, has_headings)
        return await asyncio.to_thread(self._shown, upload)

    async def _remember(self, values: Values, request: gr.Request) -> None:
        if values[self._upload] is not None:
            self._visitors.of(request).upload = self.chosen(values)

    def _shown(self, upload: Upload | None) -> Values:
        shown: Values = {column: gr.update(choices=[_NONE], value=0) for column in self._columns}
        if upload is None:
            return shown | {self._upload: None, self._sheet: gr.update(value=None, visible=False), self._preview: ""}
        sheets = upload.sheets()
        upload = replace(upload, sheet=upload.sheet if upload.sheet in sheets else next(iter(sheets), None))
        shown |= {
            self._upload: upload,
            self._sheet: gr.update(choices=sheets, value=upload.sheet, visible=bool(sheets)),
        }
        try:
            table = upload.table()
        except Refusal as refusal:
            return shown | {self._preview: mistake(refusal)}
        choices = [_NONE, *((name or str(number), number) for number, name in enumerate(table.columns, 1))]
        for column, number in zip(self._columns, upload.columns or usual_columns(table), strict=True):
            shown[column] = gr.update(choices=choices, value=number)
        return shown | {self._preview: first_rows(table)}
