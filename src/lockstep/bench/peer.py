"""transformers, as a peer for decoding speed."""

import statistics
import time
from itertools import pairwise

import torch

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings


class TransformersPeer:
    def __init__(self, settings: Settings) -> None:
        try:
            from transformers import AutoModelForCausalLM
        except ImportError as error:
            raise SettingsError("--against transformers needs the transformers package") from error
        model = AutoModelForCausalLM.from_pretrained(settings.model_path, dtype=getattr(torch, settings.dtype))
        self._model = torch.nn.Module.to(model, settings.device)
        self._device = settings.device

    @torch.inference_mode()
    def time_decoding(self, prompts: list[list[int]], num_steps: int) -> float:
        """Seconds of the median greedy step. A bare loop over the model is a little faster than its `generate`."""
        tokens, cache, times = torch.tensor(prompts, device=self._device), None, []
        for _ in range(num_steps + 1):
            result = self._model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = result.logits.argmax(dim=2), result.past_key_values
            tokens.tolist()  # Waits for the device, as a check for the end of the text would.
            times.append(time.perf_counter())
        return statistics.median(end - begin for begin, end in pairwise(times))
