"""The prompts that `lockstep verify` sends."""

from pathlib import Path

from lockstep.client.records import read_records

_FIELDS = ("name", "size", "color", "owner", "price")
_CLASS = "\n".join(
    [
        "class Order:",
        f"    def __init__(self, {', '.join(_FIELDS)}):",
        *(f"        self.{name} = {name}" for name in _FIELDS),
        *(f"\n    def get_{name}(self):\n        return self.{name}" for name in _FIELDS),
    ]
)

# Predictable and free text, short and long. The last is longer than DeepSeek-V4's window and its largest page.
PROBES = (
    "Write a class User with fields price, size.",
    "Tell a story about the lantern.",
    "Mo has 18 shells. Mo buys 9 more. Mo sells 4. How many shells does Mo have now?",
    "中国的首都是哪里？",
    f"```python\n{_CLASS}\n```\n\nWrite a class Parcel with fields {', '.join(_FIELDS)}.",
)


def read_prompts(path: Path | None) -> list[str]:
    if path is None:
        return list(PROBES)
    records = read_records(path, {"prompt": ("text", "question")})
    return [record.text("prompt") for record in records]
