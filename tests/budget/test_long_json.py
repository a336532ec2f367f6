import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from lockstep.frontend.turns import Turns
from lockstep.server.long_json import LongList, encode, in_turns, long_list, mapped_list


def sent(value):
    async def chunks():
        return [chunk async for chunk in in_turns(encode(value), Turns())]

    return asyncio.run(chunks())


@given(st.lists(st.tuples(st.text(), st.lists(st.text() | st.none())), min_size=1), st.integers(0, 2000))
def test_the_json_is_that_of_plain_lists_whatever_the_strings_hold(pairs, entries_per_item):
    value = [[text + "\0", long_list(items, entries_per_item)] for text, items in pairs]
    assert json.loads(b"".join(sent(value))) == [[text + "\0", items] for text, items in pairs]


def test_items_are_made_only_as_their_chunk_is_sent():
    numbers = iter(range(10**9))
    chunks = encode({"numbers": long_list(numbers)})
    assert next(chunks).startswith(b'{"numbers":[0,1,2,')
    assert next(numbers) < 20_000


def test_a_mapped_list_can_be_sent_twice():
    mapped = mapped_list(str, range(3))
    assert sent([mapped, mapped]) == [b'[["0","1","2"],["0","1","2"]]']


def test_a_kept_list_grows_and_encodes_each_item_once():
    kept = LongList(kept=True)
    for start in range(0, 90_000, 30_000):
        kept.extend(iter(range(start, start + 30_000)))  # An iterator cannot be read twice.
        chunks = sent(kept)
        assert json.loads(b"".join(chunks)) == list(range(start + 30_000))
        assert max(map(len, chunks)) < 1 << 18
