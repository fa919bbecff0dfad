"""`FileForm`: upload a file, see its first rows, and choose its sheet and its columns."""

from typing import Any

import gradio as gr

from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.browser import Values
from hf_icv.serve.playground.markup import first_rows, mistake
from hf_icv.serve.playground.pairs import HEADINGS, Columns, Upload, usual_columns

_NONE = ("None", 0)


class FileForm:
    def __init__(self) -> None:
        self._upload = gr.State(None)
        file = gr.File(label="Pairs", height=140)
        with gr.Row():
            self._sheet = gr.Dropdown(label="Sheet", visible=False, interactive=True, filterable=False)
            has_headings = gr.Checkbox(True, label="The file has a row of headings")
        self._preview = gr.HTML(elem_id="preview")
        with gr.Row():
            self._columns = [
                gr.Dropdown([_NONE], label=f"Column for “{name}”", interactive=True, filterable=False)
                for name in HEADINGS
            ]
        self.inputs: set[Any] = {self._upload, *self._columns}
        outputs = [self._upload, self._sheet, self._preview, *self._columns]
        file.change(self._open, [file, has_headings], outputs, trigger_mode="always_last", show_progress="hidden")
        for change in (self._sheet.input, has_headings.input):
            change(self._open, [file, has_headings, self._sheet], outputs, show_progress="hidden")

    def chosen(self, values: Values) -> tuple[Upload, Columns]:
        if values[self._upload] is None:
            raise Refusal("Choose a file of pairs first.")
        return values[self._upload], Columns(*(int(values[column] or 0) for column in self._columns))

    def _open(self, path: str | None, has_headings: bool, sheet: str | None = None) -> Values:
        sheets = [] if path is None else Upload(path).sheets()
        sheet = sheet if sheet in sheets else next(iter(sheets), None)
        shown: Values = {column: gr.update(choices=[_NONE], value=0) for column in self._columns}
        shown |= {self._sheet: gr.update(choices=sheets, value=sheet, visible=bool(sheets))}
        if path is None:
            return shown | {self._upload: None, self._preview: ""}
        upload = Upload(path, sheet, has_headings)
        try:
            table = upload.table()
        except Refusal as refusal:
            return shown | {self._upload: upload, self._preview: mistake(refusal)}
        choices = [_NONE, *((name or str(number), number) for number, name in enumerate(table.columns, 1))]
        for column, usual in zip(self._columns, usual_columns(table), strict=True):
            shown[column] = gr.update(choices=choices, value=usual)
        return shown | {self._upload: upload, self._preview: first_rows(table)}
