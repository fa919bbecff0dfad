"""`Controls`: the sliders, the decay and the sampling, and the part of a request that they stand for."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
import pandas as pd
import torch

from hf_icv.runtime.decay import ExponentialDecay, parse_decay
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.markup import favourites, paragraph

Values = dict[Any, Any]
"""Each component's value, as Gradio gives and takes them."""

YOURS = "Your adapter"
_DECAYS = [
    ("As each adapter was saved", "own"),
    ("Never", "none"),
    ("Quickly at first (exponential)", "exponential"),
    ("Evenly (linear)", "linear"),
    ("Slowly at first (cosine)", "cosine"),
    ("All at once (step)", "step"),
]
_FADED = 0.05  # what an exponential decay has left when the others end
_DRAWN_TOKENS = 80
# A plot takes on other adapters only with a new legend, which rebuilds it from the lines that it has by then. So this
# follows the lines as a step of its own: in one update with them, Gradio would apply the legend first.
_NEW_LEGEND = "plot => ({__type__: 'update', colors_in_legend: [...new Set(plot.data.map(row => row[2]))]})"


class Controls:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.own_name = gr.State(None)
        advice = "0 is off, 1 is an adapter's usual strength, and below 0 steers the other way."
        gr.HTML(paragraph(advice if catalog.adapters else "No adapter is loaded yet."))
        self.sliders: dict[str, gr.Slider] = {}
        for name in catalog.adapters:
            config = catalog.steered.steering_config[name]
            when = "once the chat is" if config.gate and config.gate.stored.live else "on prompts"
            gate = "" if config.gate is None else f" It acts only {when} about “{config.gate.stored.name}”."
            with gr.Group(elem_classes="adapter"):
                self.sliders[name] = _slider(name, float(not self.sliders))
                gr.HTML(paragraph(f"{config.description or 'It has no description.'}{gate}") + favourites(config))
        self.own = _slider(YOURS, 0, visible=False)
        self.apply = gr.Button("Apply to the last reply", size="sm", elem_id="apply")
        with gr.Accordion("Fade out (decay)", open=False):
            self.decay = gr.Dropdown(_DECAYS, value="own", label="Steering fades as a reply goes on", filterable=False)
            self.steps = gr.Slider(1, 64, 16, step=1, label="Over this many tokens")
            self.floor = gr.Slider(0, 1, 0, step=0.05, label="Down to this share")
        curve = gr.LinePlot(
            self._curves({name: slider.value for name, slider in self.sliders.items()}, None),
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
        drawn: set[Any] = {*self.sliders.values(), self.own, self.decay, self.steps, self.floor}
        self.inputs = {*drawn, self.own_name, self.temperature, self.seed, self.length}

        def lines(values: Values) -> Any:
            try:
                return self._curves(self._strengths(values), self._decay(values), values[self.own_name])
            except Refusal:  # sending a message shows it
                return gr.skip()

        changes, inputs = [each.change for each in drawn], {*drawn, self.own_name}
        on = gr.on(changes, lines, inputs, curve, trigger_mode="always_last", preprocess=False, show_progress="hidden")
        on.then(None, curve, curve, js=_NEW_LEGEND)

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
        sliders, own = dict(self.sliders), values[self.own_name]
        if own is not None and values[self.own]:
            if own not in self._catalog.steered.steering_config:
                raise Refusal(
                    "Your adapter has made room for newer ones. Set its slider to 0. You can still download it."
                )
            sliders[own] = self.own
        return {name: _number(values, slider) for name, slider in sliders.items() if values[slider]}

    def _decay(self, values: Values) -> str | None:
        name, steps, floor = values[self.decay], round(_number(values, self.steps)), _number(values, self.floor)
        if name in ("own", "none"):
            return None if name == "own" else "none"
        return f"{name}:{round(_FADED ** (1 / steps), 3) if name == 'exponential' else steps}:{round(floor, 3):g}"

    def _curves(self, strengths: Mapping[str, float], decay: str | None, own: str | None = None) -> pd.DataFrame:
        steps, rows = torch.arange(_DRAWN_TOKENS), list[tuple[int, float, str]]()
        for name, strength in strengths.items():
            schedule = self._catalog.steered.steering_config[name].decay if decay is None else parse_decay(decay)
            line = (strength * (schedule or ExponentialDecay(1.0)).factor(steps)).tolist()
            rows += [(step, value, YOURS if name == own else name) for step, value in enumerate(line) if strength]
        return pd.DataFrame(rows, columns=["Token of the reply", "Strength", "Adapter"])


def _number(values: Values, slider: gr.Slider) -> float:
    """While someone types in a slider's box, it may be empty or out of range, which Gradio would report as a fault."""
    return float(min(max(values[slider] or 0, slider.minimum), slider.maximum))


def _slider(label: str, value: float, visible: bool = True) -> gr.Slider:
    return gr.Slider(-2, 2, value, step=0.05, label=label, visible=visible, interactive=True)
