"""The masks of a step's picks, on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lockstep.ops.transfer import upload
from lockstep.protocol.step_plan import StepMasks
from lockstep.sampling.masks import num_words

_ALL_TOKENS = -1  # A word with every bit set.


class MaskBuffer:
    """`words` lies at a fixed address, so that a recording can read it. Between steps it allows every token."""

    def __init__(self, max_picks: int, vocab_size: int, device: torch.device) -> None:
        self.words = torch.full((max_picks, num_words(vocab_size)), _ALL_TOKENS, dtype=torch.int32, device=device)

    @contextmanager
    def filled(self, masks: StepMasks) -> Iterator[None]:
        """Work that is queued inside sees `masks`. Only the distinct ones cross the bus, and the host never waits."""
        device = self.words.device
        staged = torch.empty((len(masks.masks), self.words.shape[1]), dtype=torch.int32, pin_memory=self.words.is_cuda)
        for row, mask in zip(staged.numpy(), masks.masks, strict=True):
            row[:] = np.frombuffer(mask, np.int32)
        picks = upload(list(masks.mask_indices), torch.int64, device)
        indices = upload(list(masks.mask_indices.values()), torch.int64, device)
        self.words.index_copy_(0, picks, staged.to(device, non_blocking=True)[indices])
        yield
        self.words.index_fill_(0, picks, _ALL_TOKENS)
