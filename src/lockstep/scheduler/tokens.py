"""A sequence's tokens, held so that all the choices of a prompt share one copy of it."""

from collections.abc import Sequence
from typing import overload


class Tokens(Sequence[int]):
    """The prompt, which is never changed, and then the output."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self.output: list[int] = []

    def __len__(self) -> int:
        return len(self._prompt) + len(self.output)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        num_prompt = len(self._prompt)
        if isinstance(index, int):
            position = range(len(self))[index]
            return self._prompt[position] if position < num_prompt else self.output[position - num_prompt]
        start, stop, step = index.indices(len(self))
        assert step == 1
        return self._prompt[start:stop] + self.output[max(start - num_prompt, 0) : max(stop - num_prompt, 0)]

    def as_list(self) -> list[int]:
        """It must not be changed, since it may be the prompt itself."""
        return self._prompt + self.output if self.output else self._prompt
