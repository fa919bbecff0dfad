"""Put the playground's tabs on one page, and that on a server."""

import os
from pathlib import Path

import gradio as gr
from fastapi import FastAPI

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.guard import MAX_BODY_BYTES
from hf_icv.serve.playground.chat_tab import ChatTab
from hf_icv.serve.playground.fence import Fence
from hf_icv.serve.playground.make_tab import MakeTab
from hf_icv.serve.playground.markup import paragraph
from hf_icv.serve.playground.workshop import Workshop

_INTRODUCTION = (
    "An adapter changes how a model answers by nudging its inner activations, with no prompt. Send a message to see "
    "{model} reply without and with it. Then move a slider, and press “Answer again”."
)
_NO_FITTING = "Making adapters is switched off here. Whoever runs this server can allow it with --fitting."
_HOUR = 3600
_MOST_EVENTS = 256


def make_playground(catalog: Catalog, engine: Engine, scratch: Path, *, fitting: bool, needs_key: bool) -> FastAPI:
    """An app whose lifespan must be run. `scratch` is the only folder that it writes to or serves from."""
    os.environ["GRADIO_TEMP_DIR"] = str(scratch)
    with gr.Blocks(title="hf_icv playground", analytics_enabled=False, delete_cache=(_HOUR, 24 * _HOUR)) as page:
        introduction = paragraph(_INTRODUCTION.format(model=catalog.base_id or "the model"), "lead")
        gr.HTML(f"<h1>hf_icv playground</h1>{introduction}")
        with gr.Tabs() as tabs:
            with gr.Tab("Chat", id="chat"):
                chat = ChatTab(catalog, engine, needs_key=needs_key)
            with gr.Tab("Make an adapter"):
                if fitting:
                    MakeTab(catalog, Workshop(catalog, scratch), chat.dials, tabs)
                else:
                    gr.HTML(paragraph(_NO_FITTING, "lead"))
    page.queue(max_size=_MOST_EVENTS, default_concurrency_limit=None)  # the engine has the limit on replies
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    app: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        page,
        "/",
        theme=theme.set(body_text_color_subdued="*neutral_500"),
        css_paths=Path(__file__).with_name("style.css"),
        max_file_size=MAX_BODY_BYTES - 2**12,  # so that the page says so itself
        footer_links=[],
        run_history=False,
        show_error=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
    app.add_middleware(Fence, scratch, uploads=fitting)
    return app
