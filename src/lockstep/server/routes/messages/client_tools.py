"""Anthropic's built-in tools that the client runs. Its own models know them by their type, and others must be told."""

from typing import NamedTuple

from lockstep.server.routes.blocks.history import Json


class ClientTool(NamedTuple):
    description: str
    schema: Json


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _commands(names: list[str], parameters: Json) -> Json:
    properties = {"command": {"type": "string", "enum": names}, **parameters}
    return {"type": "object", "properties": properties, "required": ["command"]}


_EDITING_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDITING: Json = {
    "path": _text("The file or directory."),
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "view: the first and last line."},
    "file_text": _text("create: the whole text of the file."),
    "old_str": _text("str_replace: the text to replace, which must occur exactly once."),
    "new_str": _text("str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "insert: the line to insert after, or 0 for the start."},
}
_INSERTED = _text("insert: the text to insert.")
_EDITOR = "View, create and edit text files."

_BASH = ClientTool(
    "Run a command in a bash shell, which keeps its state between calls.",
    {
        "type": "object",
        "properties": {
            "command": _text("The command to run."),
            "restart": {"type": "boolean", "description": "Restart the shell instead of running a command."},
        },
    },
)
_TEXT_EDITOR = ClientTool(_EDITOR, _commands(_EDITING_COMMANDS, _EDITING | {"insert_text": _INSERTED}))
_OLDER_TEXT_EDITOR = ClientTool(
    _EDITOR, _commands(_EDITING_COMMANDS, _EDITING | {"new_str": _text("str_replace and insert: the new text.")})
)
_MEMORY = ClientTool(
    "Keep notes between conversations, as files below /memories. View that directory before you start a task.",
    _commands(
        [*_EDITING_COMMANDS, "delete", "rename"],
        _EDITING | {"insert_text": _INSERTED, "old_path": _text("rename: from."), "new_path": _text("rename: to.")},
    ),
)


def client_tool(tool_type: str) -> ClientTool | None:
    """A type is a name and a date. None for a tool that Anthropic's servers run, or that needs vision."""
    name, _, date = tool_type.rpartition("_")
    if name == "text_editor":
        return _OLDER_TEXT_EDITOR if date < "20250728" else _TEXT_EDITOR
    return {"bash": _BASH, "memory": _MEMORY}.get(name)
