"""The tab in which the two replies stand side by side."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import partial

import gradio as gr

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.marks import THOUGHT
from hf_icv.serve.playground.browser import HOLD_BACK_LARGE_TEXTS, Values, keep_in_browser, text_of
from hf_icv.serve.playground.collection import Collection
from hf_icv.serve.playground.controls import Controls
from hf_icv.serve.playground.conversation import SIDES, TITLES, Conversation, Exchange, as_curl, as_python
from hf_icv.serve.playground.markup import bubble, final_readings, live_readings, mistake, paragraph
from hf_icv.serve.playground.visitors import Visitors

# The browser does it, since only it knows what has been typed since the message left.
_WITHOUT_WHAT_WAS_TAKEN = (
    "(taken, now) => { const [sent] = JSON.parse(taken); return now.startsWith(sent) ? now.slice(sent.length) : now }"
)
_ENDINGS = {
    "length": "A reply was cut off at the longest length, which you can raise under Sampling.",
    "content_filter": "The server stopped a reply, since a probe fired.",
}


class ChatTab:
    def __init__(
        self, catalog: Catalog, engine: Engine, visitors: Visitors, collection: Collection, *, needs_key: bool
    ) -> None:
        self._catalog, self._engine, self._visitors, self._needs_key = catalog, engine, visitors, needs_key
        with gr.Row():
            with gr.Column(scale=3, min_width=280):
                send, again, stop, clear = self._lay_out()
            with gr.Column(scale=1, min_width=280):
                self.controls = Controls(catalog, collection, visitors)

        self._taken = gr.Textbox(visible="hidden")
        self._taken.change(None, [self._taken, self._message], self._message, js=_WITHOUT_WHAT_WAS_TAKEN)
        self._outputs = [self._message, self._taken, self._notice, self._python, self._curl]
        self._outputs += [*self._chats, *self._readings]
        inputs = {self._system, *self.controls.inputs}
        # By default, Gradio drops an event without a sign while the last one of its kind runs.
        on = partial(gr.on, outputs=self._outputs, show_progress="hidden", trigger_mode="multiple")
        answer_on = partial(on, fn=self._answer, js=HOLD_BACK_LARGE_TEXTS, preprocess=False)
        answer_on([send.click, self._message.submit], inputs={*inputs, self._message})
        answer_on([again.click, self.controls.apply.click], inputs=inputs)
        on([clear.click, *(chat.clear for chat in self._chats)], self._clear)
        self.controls.apply.click(None, js="() => document.querySelector('#steered').scrollIntoView()")
        stop.click(self._stop)

    def resume_on(self, page: gr.Blocks) -> None:
        """Show a page that loads the visitor's chat, with any replies that are still being written."""
        keep_in_browser(page, {"message": self._message, "system": self._system, **self.controls.kept})
        page.load(self._resume, outputs=self._outputs, show_progress="hidden")

    async def _resume(self, request: gr.Request) -> AsyncIterator[Values]:
        conversation = self._visitors.of(request).conversation
        async for update in self._follow(conversation, conversation.follow(), request):
            yield update

    def _lay_out(self) -> list[gr.Button]:
        chats = self._catalog.chats
        with gr.Row():
            self._chats = [_chatbot(label) for label in TITLES]
        self._message = gr.Textbox(
            label="Your message" if chats else "A text for the model to continue",
            placeholder="What is the capital of Australia?" if chats else "The hotel was",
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
        conversation = self._visitors.of(request).conversation
        try:
            question = text_of(values[self._message], "Your message") if self._message in values else None
            system = text_of(values[self._system], "The system prompt")
            options = await asyncio.to_thread(self.controls.options, values)  # which may load an adapter
        except Refusal as refusal:
            yield {self._notice: mistake(refusal)}
            return
        growing = conversation.ask(self._catalog, self._engine, question, system, options)
        async for update in self._follow(conversation, growing, request, question):
            yield update

    async def _follow(
        self,
        conversation: Conversation,
        growing: AsyncGenerator[None, None],
        request: gr.Request,
        typed: str | None = None,
    ) -> AsyncIterator[Values]:
        """What was `typed` leaves its box once the replies begin, and comes back if they fail."""
        at_first = self._blank() | {self._notice: paragraph("Writing …")}
        at_first |= {self._taken: json.dumps([typed, time.time()])} if typed else {}  # a change, even if typed twice
        try:
            async for _ in growing:
                yield at_first | self._shown(conversation) | self._live_readings(conversation)
                at_first = {}
        except Refusal as refusal:
            returned = {self._message: typed} if typed and not at_first else {}
            yield self._shown(conversation) | returned | {self._notice: mistake(refusal)}
            return
        for last in conversation.exchanges[-1:]:
            site = request.headers.get("origin") or str(request.base_url).rstrip("/")  # a proxy may replace Host
            url, key = f"{site}/v1", self._needs_key
            chats = list(map(conversation.turns, SIDES))
            ending = " ".join(text for why, text in _ENDINGS.items() if why in last.finish_reasons)
            code = {
                self._python: as_python(url, last.request, needs_key=key),
                self._curl: as_curl(url, last.request, needs_key=key),
            }
            yield (
                self._shown(conversation) | self._live_readings(conversation) | code | {self._notice: paragraph(ending)}
            )
            found = [
                live + await asyncio.to_thread(final_readings, self._catalog, side, chats[side])
                for side, live in enumerate(self._live(last))
            ]
            if any(last is each for each in conversation.exchanges[-1:]):  # and not cleared or replaced since
                yield dict(zip(self._readings, found, strict=True))
        yield {self._notice: gr.skip()}  # Gradio sends the last update twice, and it may be stale by then

    async def _stop(self, request: gr.Request) -> None:
        self._visitors.of(request).conversation.stop()

    async def _clear(self, request: gr.Request) -> Values:
        conversation = self._visitors.of(request).conversation
        conversation.clear()
        return self._shown(conversation) | self._blank()

    def _shown(self, conversation: Conversation) -> Values:
        return {
            self._chats[side]: [message for each in conversation.exchanges for message in _messages(each, side)]
            for side in SIDES
        }

    def _live_readings(self, conversation: Conversation) -> Values:
        return (
            dict(zip(self._readings, self._live(conversation.exchanges[-1]), strict=True))
            if conversation.exchanges
            else {}
        )

    def _live(self, exchange: Exchange) -> list[str]:
        return [live_readings(self._catalog, side, exchange.answers[side].pieces) for side in SIDES]

    def _blank(self) -> Values:
        return dict.fromkeys([self._notice, self._python, self._curl, *self._readings], "")


def _messages(exchange: Exchange, side: int) -> Iterator[gr.ChatMessage]:
    yield gr.ChatMessage(bubble(exchange.question), "user")
    if thought := exchange.answers[side].text(THOUGHT):
        yield gr.ChatMessage(bubble(thought), metadata={"title": "Thought"})
    yield gr.ChatMessage(bubble(exchange.answers[side].text()))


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
