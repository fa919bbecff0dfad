"""The messages, tools and formats in a request."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from hf_icv.serve.errors import Refusal
from hf_icv.serve.fields import Many, Strict


class TextPart(Strict):
    type: Literal["text"]
    text: str


class CalledFunction(Strict):
    name: str
    arguments: str = "{}"


class Call(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Many[TextPart] | str = ""
    name: str | None = None
    """Only a label, unless it is a tool's."""
    reasoning_content: str | None = None
    tool_calls: Many[Call] | None = None
    tool_call_id: str | None = None

    def turn(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        turn = self.model_dump(exclude=set() if self.role == "tool" else {"name"}, exclude_none=True)
        return turn | {"role": "system" if self.role == "developer" else self.role, "content": text}


class Function(Strict):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(
        default_factory=lambda: {"type": "object", "properties": {}, "additionalProperties": False}
    )
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude={"function": {"strict"}})


class NamedTool(Strict):
    type: Literal["function"]
    function: CalledFunction


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    own: dict[str, Any] = Field(alias="schema", default_factory=dict)
    strict: bool = False


class ResponseFormat(Strict):
    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any]:
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise Refusal("response_format.json_schema is required.", "response_format.json_schema")
        return self.json_schema.own


def schema_of_calls(tools: Sequence[Tool], choice: str | NamedTool) -> dict[str, Any]:
    """Of one call, as a name and its arguments, to the tool that is chosen or to any."""
    functions = [
        tool.function for tool in tools if isinstance(choice, str) or tool.function.name == choice.function.name
    ]
    if not functions:
        raise Refusal("tool_choice names a function that is not among the tools.", "tool_choice")
    calls = [
        {
            "type": "object",
            # With an id of its own, a schema's references are still to its own definitions.
            "properties": {
                "name": {"const": each.name},
                "arguments": {"type": "object", **each.parameters, "$id": f"urn:tool:{number}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, each in enumerate(functions)
    ]
    return {"anyOf": calls}
