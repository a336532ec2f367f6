"""Writing admitted requests into the slot table: their tokens and sampling parameters, on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import fields

from lockstep.ops.transfer import upload, upload_array
from lockstep.ops.types import SlotTable
from lockstep.protocol.messages import MAX_BIASES, SamplerFields, Sampling
from lockstep.protocol.seeds import seed_of_choice
from lockstep.protocol.step_plan import Admission, Run

# Fields of `SlotTable` that share one tensor, so that one copy fills them all.
_INTEGER_FIELDS = ("lengths", "prompt_lengths", "top_k", "num_biases")
_FLOAT_FIELDS = tuple(field.name for field in fields(SamplerFields) if field.type is float)

_MIN_TEMPERATURE = 1e-6  # Anything lower is greedy.
_MIN_TOP_P = 1e-30  # It admits the best token alone, as any lower value should. Float32 would round some to 0.


class Slots:
    def __init__(self, num_slots: int, max_positions: int, vocab_size: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        num_padded_slots = math.ceil(num_slots / 4) * 4  # Each field starts on 16 bytes.
        self._integers = zeros(len(_INTEGER_FIELDS), num_padded_slots)
        self._floats = zeros(len(_FLOAT_FIELDS), num_padded_slots, dtype=torch.float32)
        self._vocab_size = vocab_size
        self._device = device
        self._truncating: set[int] = set()
        self.table = SlotTable(
            tokens=zeros(num_slots, max_positions),
            seeds=zeros(num_slots, dtype=torch.int64),
            bias_tokens=zeros(num_slots, MAX_BIASES),
            bias_values=zeros(num_slots, MAX_BIASES, dtype=torch.float32),
            bias_bans=zeros(num_slots, MAX_BIASES),
            **dict(zip(_INTEGER_FIELDS, self._integers[:, :num_slots], strict=True)),
            **dict(zip(_FLOAT_FIELDS, self._floats[:, :num_slots], strict=True)),
        )

    def admit(self, admissions: Sequence[Admission]) -> None:
        if not admissions:
            return
        device = self._device
        self._write_tokens(admissions)
        integers = []
        for admission in admissions:
            self._note_truncation(admission)
            num_biases = self._write_biases(admission)
            integers.append((admission.length, admission.prompt_length, self._top_k(admission.sampling), num_biases))
        floats = [_float_fields(admission.sampling) for admission in admissions]
        seeds = [_noise_seed(admission) for admission in admissions]

        slots = upload([admission.slot for admission in admissions], torch.int64, device)
        self._integers[:, slots] = upload(integers, torch.int32, device).T
        self._floats[:, slots] = upload(floats, torch.float32, device).T
        self.table.seeds[slots] = upload(seeds, torch.int64, device)

    def _write_tokens(self, admissions: Sequence[Admission]) -> None:
        """With one scatter, however many they are."""
        width = self.table.tokens.shape[1]
        cells = np.concatenate([np.arange(len(admission.tokens)) + admission.slot * width for admission in admissions])
        tokens = np.concatenate([np.array(admission.tokens, np.int32) for admission in admissions])
        self.table.tokens.view(-1)[upload_array(cells, self._device)] = upload_array(tokens, self._device)

    def any_truncates(self, runs: Sequence[Run]) -> bool:
        """Whether any of these runs samples under top-k, top-p or min-p."""
        return any(run.samples and run.slot in self._truncating for run in runs)

    def _note_truncation(self, admission: Admission) -> None:
        sampling = admission.sampling
        cuts = self._top_k(sampling) < self._vocab_size or sampling.top_p < 1 or sampling.min_p > 0
        if cuts and sampling.temperature >= _MIN_TEMPERATURE:
            self._truncating.add(admission.slot)
        else:
            self._truncating.discard(admission.slot)

    def _top_k(self, sampling: Sampling) -> int:
        if sampling.top_k < 0:
            return self._vocab_size
        return min(sampling.top_k, self._vocab_size)

    def _write_biases(self, admission: Admission) -> int:
        """Write the biases, and the bans that hold stop tokens off until `min_new_tokens`. Returns their number."""
        sampling = admission.sampling
        banned_until = {}
        if sampling.min_new_tokens:
            banned_until = dict.fromkeys(sampling.stop_token_ids, admission.prompt_length + sampling.min_new_tokens)
        tokens = list(sampling.logit_bias | banned_until)
        if not tokens:
            return 0
        for field, values in (
            (self.table.bias_tokens, tokens),
            (self.table.bias_values, [sampling.logit_bias.get(token, 0.0) for token in tokens]),
            (self.table.bias_bans, [banned_until.get(token, 0) for token in tokens]),
        ):
            field[admission.slot, : len(tokens)] = upload(values, field.dtype, self._device)
        return len(tokens)


def _float_fields(sampling: Sampling) -> list[float]:
    values = {name: getattr(sampling, name) for name in _FLOAT_FIELDS}
    if sampling.temperature < _MIN_TEMPERATURE:
        values["temperature"] = 0.0
    values["top_p"] = max(sampling.top_p, _MIN_TOP_P)
    return list(values.values())


def _noise_seed(admission: Admission) -> int:
    """One seed for each choice of a request, wrapped into int64."""
    seed = seed_of_choice(admission.seed, admission.sampling.choice)
    return (seed + 2**63) % 2**64 - 2**63
