"""Filling the slot table."""

from collections.abc import Sequence

import torch

from lockstep.ops.transfer import upload
from lockstep.ops.types import SlotTable
from lockstep.protocol.messages import MAX_BIASES
from lockstep.protocol.step_plan import Admission

_INTEGERS = "lengths", "prompt_lengths", "top_k", "num_biases"
_FLOATS = "temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"
_MIN_TEMPERATURE = 1e-6
_CHOICE_STRIDE = 0xD1342543DE82EF95  # Odd, and unrelated to the noise's stride between positions.


class Slots:
    """The table has one row more than there are slots. Slot -1 indexes it, so padding needs no mask in PyTorch code."""

    def __init__(self, num_slots: int, max_positions: int, vocab_size: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        rows, padded = num_slots + 1, num_slots + 4 - num_slots % 4  # Each field starts on 16 bytes.
        self._integers = zeros(len(_INTEGERS), padded)
        self._floats = zeros(len(_FLOATS), padded, dtype=torch.float32)
        self._vocab_size, self._device = vocab_size, device
        self.table = SlotTable(
            tokens=zeros(rows, max_positions),
            seeds=zeros(rows, dtype=torch.int64),
            bias_tokens=zeros(rows, MAX_BIASES),
            bias_values=zeros(rows, MAX_BIASES, dtype=torch.float32),
            bias_bans=zeros(rows, MAX_BIASES),
            **dict(zip(_INTEGERS, self._integers[:, :rows], strict=True)),
            **dict(zip(_FLOATS, self._floats[:, :rows], strict=True)),
        )

    def admit(self, admissions: Sequence[Admission]) -> None:
        if not admissions:
            return
        table, device, integers, floats, seeds = self.table, self._device, [], [], []
        for admission in admissions:
            sampling = admission.sampling
            table.tokens[admission.slot, : len(admission.tokens)] = upload(admission.tokens, torch.int32, device)
            top_k = self._vocab_size if sampling.top_k < 0 else min(sampling.top_k, self._vocab_size)
            integers.append((admission.length, admission.prompt_length, top_k, self._set_biases(admission)))
            temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0.0
            floats.append((temperature, *(getattr(sampling, name) for name in _FLOATS[1:])))
            seeds.append((admission.seed + sampling.choice * _CHOICE_STRIDE + 2**63) % 2**64 - 2**63)
        slots = upload([admission.slot for admission in admissions], torch.int64, device)
        self._integers[:, slots] = upload(integers, torch.int32, device).T
        self._floats[:, slots] = upload(floats, torch.float32, device).T
        table.seeds[slots] = upload(seeds, torch.int64, device)

    def _set_biases(self, admission: Admission) -> int:
        sampling = admission.sampling
        first_free = admission.prompt_length + sampling.min_new_tokens
        bans = dict.fromkeys(sampling.stop_token_ids if sampling.min_new_tokens else (), first_free)
        tokens = list(sampling.logit_bias | bans)
        if tokens:
            for field, values in (
                (self.table.bias_tokens, tokens),
                (self.table.bias_values, [sampling.logit_bias.get(token, 0.0) for token in tokens]),
                (self.table.bias_bans, [bans.get(token, 0) for token in tokens]),
            ):
                field[admission.slot, : len(tokens)] = upload(values, field.dtype, self._device)
        return len(tokens)
