"""The names under which every tier keeps pages.

A page's key is a hash of its tokens and of the key before it. The chain starts from the namespace and the request's
salt, so no page is ever found under another of either.
"""

from array import array
from collections.abc import Sequence
from hashlib import sha256


def root_key(namespace: str, salt: str) -> bytes:
    """`namespace` names everything but the tokens that decides a page's bytes."""
    return sha256(sha256(namespace.encode()).digest() + salt.encode(errors="surrogatepass")).digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    return sha256(previous + array("i", tokens).tobytes()).digest()


def windows_key(key: bytes, *, is_partial: bool) -> bytes:
    """Of the windows at the end of the page with that key."""
    return key + (b"partial windows" if is_partial else b"windows")
