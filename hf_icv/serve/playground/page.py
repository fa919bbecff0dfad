"""Put the playground's tabs on one page, and that on a server."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.types import Scope

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import MAX_BODY_BYTES, Access, Check
from hf_icv.serve.playground.browser import keep_tabs_open, script
from hf_icv.serve.playground.chat_tab import ChatTab
from hf_icv.serve.playground.make_tab import MakeTab
from hf_icv.serve.playground.markup import paragraph
from hf_icv.serve.playground.visitors import GiveCookie, Visitors
from hf_icv.serve.playground.workshop import Workshop

_INTRODUCTION = (
    "An adapter changes how a model answers by nudging its inner activations, with no prompt. Send a message to see "
    "{model} reply without and with it. Then move a slider, and press “Answer again”."
)
_NO_FITTING = "Making adapters is switched off here. Whoever runs this server can allow it with --fitting."
_HOUR = 3600
_MOST_EVENTS = 256
_PAGE = re.compile(
    r"/|/config|/theme\.css|/favicon\.ico|/(assets|static|svelte)/.+"
    r"|/gradio_api/(info|app_id|heartbeat/\w+|queue/join|queue/data)"
)
_UPLOADS = ("/gradio_api/upload", "/gradio_api/upload_progress")
_FILE = "/gradio_api/file="


def make_playground(
    catalog: Catalog, engine: Engine, access: Access, scratch: Path, adapter_dir: Path | None = None
) -> FastAPI:
    """An app whose lifespan must be run. `scratch` is the only folder that it serves from."""
    os.environ["GRADIO_TEMP_DIR"] = str(scratch)
    visitors, workshop = Visitors(), Workshop(catalog, scratch, adapter_dir)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(workshop.close)

    with gr.Blocks(title="hf_icv playground", analytics_enabled=False, delete_cache=(_HOUR, 24 * _HOUR)) as page:
        introduction = paragraph(_INTRODUCTION.format(model=catalog.base_id or "the model"), "lead")
        gr.HTML(f"<h1>hf_icv playground</h1>{introduction}")
        page.load(None, js=script("connection.js"))
        with gr.Tabs() as tabs:
            with gr.Tab("Chat", id="chat"):
                chat = ChatTab(catalog, engine, visitors, workshop.collection, needs_key=access.key is not None)
                chat.resume_on(page)
            with gr.Tab("Make an adapter", id="make"):
                if access.fitting:
                    MakeTab(catalog, workshop, visitors, chat.controls, tabs).resume_on(page)
                else:
                    gr.HTML(paragraph(_NO_FITTING, "lead"))
        keep_tabs_open(page)
    page.queue(max_size=_MOST_EVENTS, default_concurrency_limit=None)  # the engine has the limit on replies
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    app: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None, lifespan=lifespan),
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
    app.add_middleware(GiveCookie)
    app.add_middleware(Check, partial(_fence, folder=scratch, uploads=access.fitting))
    return app


def _fence(scope: Scope, folder: Path, *, uploads: bool) -> None:
    """Keep Gradio to the page's routes and to the files in `folder`. It would fetch any URL that a request names."""

    def check_file(item: dict[str, Any]) -> None:
        path = Path(str(item.get("path", folder)))
        if ".." in path.parts or not path.is_relative_to(folder):
            raise Refusal("A request may name only files that were uploaded or made here.", status=403)

    if (route := scope["path"]).startswith(_FILE):
        check_file({"path": route.removeprefix(_FILE)})
    elif uploads and route in _UPLOADS:
        return
    elif not _PAGE.fullmatch(route):
        raise Refusal("There is no such page. The playground is at /, and the API under /v1.", status=404)
    try:
        json.loads(scope["body"] or "null", object_hook=check_file)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise Refusal("The body is not valid JSON.") from None
