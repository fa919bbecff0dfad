"""Serve steered replies through OpenAI's API, with a playground if Gradio is installed. `server` starts it all.

A request passes the checks in `guard`, and reaches a route in `api`. There `schema.Request.read` parses it, and
`catalog.Catalog.job` makes a `job.Job` of each prompt. `engine.Engine.stream` hands that to one of the `backends`,
whose `Writer` samples each token. A `transcript.Transcript` turns the tokens into text, `parts` finds the thought and
the calls in that, and `replies.Reply` gives it OpenAI's shape.
"""
