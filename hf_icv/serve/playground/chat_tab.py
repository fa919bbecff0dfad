"""The tab in which the two replies stand side by side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import gradio as gr

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.controls import Controls, Values
from hf_icv.serve.playground.conversation import SIDES, Conversation, Exchange, as_curl, as_python
from hf_icv.serve.playground.markup import escaped, final_readings, live_readings, mistake, paragraph

_TITLES = ("Unsteered", "Steered")
_ENDINGS = {
    "length": "A reply was cut off at the longest length, which you can raise under Sampling.",
    "content_filter": "The server stopped a reply, since a probe fired.",
}


class ChatTab:
    def __init__(self, catalog: Catalog, engine: Engine, *, needs_key: bool) -> None:
        self._catalog, self._engine, self._needs_key = catalog, engine, needs_key
        self._state = gr.State(Conversation())
        with gr.Row():
            with gr.Column(scale=3, min_width=280):
                send, again, stop, clear = self._lay_out()
            with gr.Column(scale=1, min_width=280):
                self.controls = Controls(catalog)

        inputs = {self._state, self._system, *self.controls.inputs}
        outputs = [self._message, self._notice, self._python, self._curl, *self._chats, *self._readings]
        on = partial(gr.on, outputs=outputs, show_progress="hidden")
        on([send.click, self._message.submit], self._answer, {*inputs, self._message}, preprocess=False)
        on([again.click, self.controls.apply.click], self._answer, inputs, preprocess=False)
        on([clear.click, *(chat.clear for chat in self._chats)], self._clear, self._state)
        self.controls.apply.click(None, js="() => document.querySelector('#steered').scrollIntoView()")
        stop.click(self._stop, self._state)

    def _lay_out(self) -> list[gr.Button]:
        chats = self._catalog.chats
        with gr.Row():
            self._chats = [_chatbot(label) for label in _TITLES]
        self._message = gr.Textbox(
            label="Your message" if chats else "A text for the model to continue",
            placeholder="What is the capital of Australia?" if chats else "The hotel was",
            autofocus=True,
        )
        with gr.Row():
            buttons = [gr.Button("Send", variant="primary", min_width=120)]
            buttons += [gr.Button(label, min_width=120) for label in ("Answer again", "Stop", "Clear")]
        self._notice = gr.HTML(elem_id="notice")
        with gr.Accordion("System prompt", open=False, visible=chats):
            self._system = gr.Textbox(label="What the model is told before the chat", lines=2)
        with gr.Row(visible=bool(self._catalog.probes), elem_id="readings"):
            self._readings = [gr.HTML(min_width=260, elem_id=f"reading-{side}") for side in SIDES]
        with gr.Accordion("Code that gives the last steered reply", open=False):
            self._python = gr.Code(language="python", label="Python", interactive=False, elem_id="python")
            self._curl = gr.Code(language="shell", label="curl", interactive=False, elem_id="curl")
        return buttons

    async def _answer(self, values: Values, request: gr.Request) -> AsyncIterator[Values]:
        """Answer the message, or the last one again if the event has none."""
        question = (values[self._message] or "") if self._message in values else None
        conversation: Conversation = values[self._state]
        at_first: Values = self._blank() | ({self._message: ""} if question else {})
        try:
            system, options = values[self._system] or "", self.controls.options(values)
            async with aclosing(conversation.ask(self._catalog, self._engine, question, system, options)) as growing:
                async for _ in growing:
                    yield at_first | self._shown(conversation) | self._live_readings(conversation)
                    at_first = {}
        except Refusal as refusal:
            typed = {self._message: question} if question else {}
            yield self._shown(conversation) | typed | {self._notice: mistake(refusal)}
            return
        yield self._shown(conversation) | self._live_readings(conversation)
        for last in conversation.exchanges[-1:]:
            site = request.headers.get("origin") or str(request.base_url).rstrip("/")  # a proxy may replace Host
            url, key = f"{site}/v1", self._needs_key
            chats = list(map(conversation.turns, SIDES))
            found = [
                live + await asyncio.to_thread(final_readings, self._catalog, title, chat)
                for live, title, chat in zip(self._live(last), _TITLES, chats, strict=True)
            ]
            if any(last is each for each in conversation.exchanges[-1:]):  # and not cleared or replaced since
                yield dict(zip(self._readings, found, strict=True)) | {
                    self._python: as_python(url, last.request, needs_key=key),
                    self._curl: as_curl(url, last.request, needs_key=key),
                    self._notice: paragraph(
                        " ".join(text for why, text in _ENDINGS.items() if why in last.finish_reasons)
                    ),
                }

    async def _stop(self, conversation: Conversation) -> None:
        conversation.stop()

    async def _clear(self, conversation: Conversation) -> Values:
        conversation.clear()
        return self._shown(conversation) | self._blank()

    def _shown(self, conversation: Conversation) -> Values:
        """A chatbot takes its text for HTML, even with Markdown off."""
        return {
            self._chats[side]: [turn | {"content": escaped(turn["content"])} for turn in conversation.turns(side)]
            for side in SIDES
        }

    def _live_readings(self, conversation: Conversation) -> Values:
        return (
            dict(zip(self._readings, self._live(conversation.exchanges[-1]), strict=True))
            if conversation.exchanges
            else {}
        )

    def _live(self, exchange: Exchange) -> list[str]:
        return [live_readings(self._catalog, *side) for side in zip(_TITLES, exchange.pieces, strict=True)]

    def _blank(self) -> Values:
        return dict.fromkeys([self._notice, self._python, self._curl, *self._readings], "")


def _chatbot(label: str) -> gr.Chatbot:
    return gr.Chatbot(
        label=label,
        elem_id=label.lower(),
        elem_classes="chat",
        height=300,
        min_width=260,
        render_markdown=False,
        latex_delimiters=[],
        buttons=[],
        feedback_options=None,
    )
