import io

from rich.console import Console

from hf_icv.text.highlight import TokenScores


def test_coloured_text_stays_text():
    scores = TokenScores([("<script>[red]", 0.0), ("\x1b[2J", 1.0)])
    assert "&lt;script&gt;[red]</span>" in scores._repr_html_()
    assert scores._repr_html_().index("#ffffff") < scores._repr_html_().index("#ff8c00")
    Console(file=(shown := io.StringIO()), force_terminal=True, color_system="truecolor", no_color=False).print(scores)
    assert "48;2;255;255;255m<script>[red]" in shown.getvalue()
    assert "48;2;255;140;0m\\x1b[2J" in shown.getvalue()
