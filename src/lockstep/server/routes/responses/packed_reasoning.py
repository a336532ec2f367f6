"""A reasoning item's `encrypted_content`. Some clients send back nothing else, so it carries the text, unencrypted."""

import base64

_PREFIX = "lockstep-v1:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Empty for what another server wrote. Raises ValueError if it is ours, but damaged."""
    if not packed.startswith(_PREFIX):
        return ""
    return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
