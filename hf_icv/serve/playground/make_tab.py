"""The tab in which a visitor makes an adapter."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import gradio as gr

from hf_icv.model.generator import SteeredGenerator
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.playground.controls import Controls, Values
from hf_icv.serve.playground.markup import mistake, paragraph
from hf_icv.serve.playground.workshop import FOLDER, MOST_PAIRS, Fit, Workshop

_INSTRUCTION = "Say how the model should answer. It practises with that in its prompt, and then does so without it."
_TABLE = "Show a reply as it is, and as you want it. A dozen rows work well. The questions may all be left out."
_FILE = (
    f"A spreadsheet or a JSON file of up to {MOST_PAIRS} rows and 1 MiB, with the columns source and target, and "
    "perhaps prompt."
)
_READY = (
    "Your adapter is ready, and has a slider in the chat. To keep it, download and unzip it. Then "
    f"`hf-icv chat {FOLDER}` and `hf-icv serve {FOLDER}` take it, as does from_pretrained."
)


class MakeTab:
    def __init__(self, catalog: Catalog, workshop: Workshop, controls: Controls, tabs: gr.Tabs) -> None:
        self._workshop, self._controls = workshop, controls
        self._fits = gr.State(list[Fit]())
        gr.HTML(paragraph("This takes some minutes without a GPU. You can go on chatting meanwhile.", "lead"))
        with gr.Tab("From an instruction", visible=catalog.chats):
            instruction = gr.Textbox(label="Instruction", info=_INSTRUCTION, placeholder="Answer in bullet points.")
            by_instruction = gr.Button("Make it from the instruction", variant="primary")
        with gr.Tab("From a table"):
            gr.HTML(paragraph(_TABLE))
            table = gr.Dataframe(
                [["", "", ""]] * 12,
                headers=["Question", "Plain reply", "Wanted reply"],
                type="array",
                wrap=True,
                interactive=True,
                elem_id="pairs",
            )
            quick_table, by_table = _quick_and_start("table")
        with gr.Tab("From a file"):
            gr.HTML(paragraph(_FILE))
            file = gr.File(label="Pairs", height=140)
            quick_file, by_file = _quick_and_start("file")
        self._status = gr.HTML(elem_id="status")
        with gr.Row():
            self._cancel = gr.Button("Cancel", variant="stop", visible=False)
            self._try = gr.Button("Try it", variant="primary", visible=False)
            self._download = gr.DownloadButton("Download it", visible=False)

        self._start_on(by_instruction, workshop.from_instruction, instruction)
        self._start_on(by_table, workshop.from_table, table, quick_table)
        self._start_on(by_file, workshop.from_file, file, quick_file)
        self._cancel.click(_cancel, self._fits)
        self._try.click(lambda: gr.Tabs(selected="chat"), outputs=tabs)

    def _start_on(self, button: gr.Button, method: Callable[..., SteeredGenerator], *fields: Any) -> None:
        async def make(fits: list[Fit], *given: Any) -> AsyncIterator[Values]:
            fits.append(fit := Fit())
            try:
                async with aclosing(self._workshop.run(fit, partial(method, *given))) as working:
                    async for _ in working:
                        yield {
                            self._status: paragraph(f"{fit.progress} …", "lead"),
                            self._cancel: gr.update(visible=True),
                        }
                outcome = self._outcome(fit)
            except (ValueError, OverflowError) as error:
                outcome = {self._status: mistake(error)}
            finally:
                fits[:] = [other for other in fits if other is not fit]
            yield outcome | {self._cancel: gr.update(visible=bool(fits))}

        controls = self._controls
        outputs = [self._status, self._cancel, self._try, self._download, controls.own_name, controls.own]
        button.click(make, [self._fits, *fields], [*outputs, *controls.sliders.values()], show_progress="hidden")

    def _outcome(self, fit: Fit) -> Values:
        if fit.name is None:
            return {self._status: paragraph("Cancelled. Nothing has changed.", "lead")}
        return dict.fromkeys(self._controls.sliders.values(), 0) | {
            self._status: paragraph("\n\n".join([_READY, *fit.remarks]), "lead"),
            self._try: gr.update(visible=True),
            self._download: gr.update(value=str(self._workshop.archive(fit.name)), visible=True),
            self._controls.own_name: fit.name,
            self._controls.own: gr.update(value=1, visible=True),
        }


def _quick_and_start(source: str) -> tuple[gr.Checkbox, gr.Button]:
    quick = gr.Checkbox(label="Be quick", info="Much faster, but the adapter is rougher and loses more answers.")
    return quick, gr.Button(f"Make it from the {source}", variant="primary")


def _cancel(fits: list[Fit]) -> None:
    for fit in fits:
        fit.cancelled = True
