"""`Controls`: the sliders, the decay and the sampling, and the part of a request that they stand for."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr
import pandas as pd
import torch

from hf_icv.runtime.decay import ExponentialDecay, parse_decay
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.browser import Values
from hf_icv.serve.playground.collection import MOST_EACH, Collection, Made
from hf_icv.serve.playground.markup import favourites, paragraph
from hf_icv.serve.playground.visitors import Visitor, Visitors

_DECAYS = [
    ("As each adapter was saved", "own"),
    ("Never", "none"),
    ("Quickly at first (exponential)", "exponential"),
    ("Evenly (linear)", "linear"),
    ("Slowly at first (cosine)", "cosine"),
    ("All at once (step)", "step"),
]
_ADVICE = "0 is off, 1 is an adapter's usual strength, and below 0 steers the other way."
_FADED = 0.05  # what an exponential decay has left when the others end
_DRAWN_TOKENS = 80
# A plot takes on other adapters only with a new legend, which rebuilds it from the lines that it has by then. So this
# follows the lines as a step of its own: in one update with them, Gradio would apply the legend first.
_NEW_LEGEND = "plot => ({__type__: 'update', colors_in_legend: [...new Set(plot.data.map(row => row[2]))]})"


class Controls:
    def __init__(self, catalog: Catalog, collection: Collection, visitors: Visitors) -> None:
        self._catalog, self._collection = catalog, collection
        self._made = gr.State(list[Made]())
        self._advice = gr.HTML(self._advise([]))
        self.sliders: dict[str, gr.Slider] = {}
        for name in catalog.adapters:
            config = catalog.steered.steering_config[name]
            when = "once the chat is" if config.gate and config.gate.stored.live else "on prompts"
            gate = "" if config.gate is None else f" It acts only {when} about “{config.gate.stored.name}”."
            with gr.Group(elem_classes="adapter"):
                self.sliders[name] = _slider(name, float(not self.sliders))
                gr.HTML(paragraph(f"{config.description or 'It has no description.'}{gate}") + favourites(config))
        self._own = [_slider("Yours", 0, visible=False) for _ in range(MOST_EACH)]
        self.apply = gr.Button("Apply to the last reply", size="sm", elem_id="apply")
        with gr.Accordion("Fade out (decay)", open=False):
            self.decay = gr.Dropdown(_DECAYS, value="own", label="Steering fades as a reply goes on", filterable=False)
            self.steps = gr.Slider(1, 64, 16, step=1, label="Over this many tokens")
            self.floor = gr.Slider(0, 1, 0, step=0.05, label="Down to this share")
        curve = gr.LinePlot(
            self._curves({name: slider.value for name, slider in self.sliders.items()}, None, []),
            x="Token of the reply",
            y="Strength",
            color="Adapter",
            y_lim=[-2, 2],
            height=190,
            show_label=False,
            elem_id="curve",
        )
        with gr.Accordion("Sampling", open=False):
            self.temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="0 takes the likeliest token.")
            self.seed = gr.Number(0, precision=0, label="Seed")
            most, usual = min(catalog.max_tokens - 1, 1024), min(catalog.max_tokens // 4 or 1, 96)
            self.length = gr.Slider(1, most, usual, step=1, label="Longest reply, in tokens")
        drawn: set[Any] = {*self.sliders.values(), *self._own, self.decay, self.steps, self.floor}
        self.inputs = {*drawn, self._made, self.temperature, self.seed, self.length}
        self.outputs: list[Any] = [self._made, self._advice, *self._own, *self.sliders.values()]
        self.kept: dict[str, Any] = {
            **{f"strength.{name}": slider for name, slider in self.sliders.items()},
            **{name: getattr(self, name) for name in ("decay", "steps", "floor", "temperature", "seed", "length")},
        }

        async def lines(values: Values, request: gr.Request) -> Any:
            own = zip(values[self._made], self._own, strict=False)
            visitors.of(request).strengths |= {made.name: _number(values, slider) for made, slider in own}
            try:
                strengths = await asyncio.to_thread(self._strengths, values)  # which may load an adapter
                return self._curves(strengths, self._decay(values), values[self._made])
            except Refusal:  # sending a message shows it
                return gr.skip()

        changes, inputs = [each.change for each in (*drawn, self._made)], {*drawn, self._made}
        on = gr.on(changes, lines, inputs, curve, trigger_mode="always_last", preprocess=False, show_progress="hidden")
        on.then(None, curve, curve, js=_NEW_LEGEND)

    def offer(self, visitor: Visitor) -> Values:
        """Give each of their adapters a slider."""
        adapters = self._collection.of(visitor.id)
        shown = {
            slider: gr.update(label=_title(made), value=visitor.strengths.get(made.name, 0), visible=True)
            for slider, made in zip(self._own, adapters, strict=False)
        }
        hidden = {slider: gr.update(visible=False) for slider in self._own[len(adapters) :]}
        return shown | hidden | {self._made: adapters, self._advice: self._advise(adapters)}

    def only(self, visitor: Visitor, name: str) -> Values:
        """`offer` them, with this one at strength 1 and every other adapter at 0."""
        visitor.strengths = {name: 1.0}
        return self.offer(visitor) | dict.fromkeys(self.sliders.values(), 0)

    def _advise(self, own: Sequence[Made]) -> str:
        return paragraph(_ADVICE if self._catalog.adapters or own else "No adapter is loaded yet.")

    def options(self, values: Values) -> dict[str, Any]:
        """With the API's names."""
        options = {
            "temperature": _number(values, self.temperature),
            "seed": round(values[self.seed] or 0),
            "max_tokens": round(_number(values, self.length)),
            "steering": self._strengths(values),
            "decay": self._decay(values),
        }
        return {name: value for name, value in options.items() if value is not None}

    def _strengths(self, values: Values) -> dict[str, float]:
        own = zip(values[self._made], self._own, strict=False)
        sliders = self.sliders | {self._collection.load(made): slider for made, slider in own if values[slider]}
        return {name: _number(values, slider) for name, slider in sliders.items() if values[slider]}

    def _decay(self, values: Values) -> str | None:
        name, steps, floor = values[self.decay], round(_number(values, self.steps)), _number(values, self.floor)
        if name in ("own", "none"):
            return None if name == "own" else "none"
        return f"{name}:{round(_FADED ** (1 / steps), 3) if name == 'exponential' else steps}:{round(floor, 3):g}"

    def _curves(self, strengths: Mapping[str, float], decay: str | None, own: Sequence[Made]) -> pd.DataFrame:
        titles = {made.key: _title(made) for made in own}
        steps, rows = torch.arange(_DRAWN_TOKENS), list[tuple[int, float, str]]()
        for name, strength in strengths.items():
            schedule = self._catalog.steered.steering_config[name].decay if decay is None else parse_decay(decay)
            line = (strength * (schedule or ExponentialDecay(1.0)).factor(steps)).tolist()
            rows += [(step, value, titles.get(name, name)) for step, value in enumerate(line) if strength]
        return pd.DataFrame(rows, columns=["Token of the reply", "Strength", "Adapter"])


def _title(made: Made) -> str:
    return f"{made.name} (yours)"


def _number(values: Values, slider: gr.Slider) -> float:
    """While someone types in a slider's box, it may be empty or out of range, which Gradio would report as a fault."""
    return float(min(max(values[slider] or 0, slider.minimum), slider.maximum))


def _slider(label: str, value: float, visible: bool = True) -> gr.Slider:
    return gr.Slider(-2, 2, value, step=0.05, label=label, visible=visible, interactive=True)
