"""A decoding step beside transformers', in alternating rounds: `python -m benchmarks.transformers_decode`."""

import os
import statistics
import sys
import time
from itertools import pairwise

import torch

from lockstep.bench import steps
from lockstep.cli import run_command
from lockstep.cli.arguments import Parser
from lockstep.cli.command_parser import positive
from lockstep.cli.flags import ENGINE_FLAGS
from lockstep.cli.resolve import build, resolve
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.system.processes import frozen_heap

PROG = "python -m benchmarks.transformers_decode"


class TransformersPeer:
    def __init__(self, settings: Settings) -> None:
        try:
            from transformers import AutoModelForCausalLM
        except ImportError as error:
            raise SettingsError("this benchmark needs the transformers package") from error
        model = AutoModelForCausalLM.from_pretrained(settings.model_path, dtype=getattr(torch, settings.dtype))
        self._model = torch.nn.Module.to(model, settings.device)
        self._device = settings.device

    @torch.inference_mode()
    def time_decoding(self, prompts: list[list[int]], num_steps: int) -> float:
        """Seconds of the median greedy step. A bare loop over the model is a little faster than its `generate`."""
        tokens = torch.tensor(prompts, device=self._device)
        cache = None
        times = []
        for _ in range(num_steps + 1):
            result = self._model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens = result.logits.argmax(dim=2)
            cache = result.past_key_values
            tokens.tolist()  # Waits for the device, as a check for the end of the text would.
            times.append(time.perf_counter())
        return statistics.median(end - begin for begin, end in pairwise(times))


def run(arguments: list[str]) -> int:
    usage = "%(prog)s --model-path MODEL [flags]"
    parser = Parser(PROG, usage, "Time a decoding step beside transformers'.", ENGINE_FLAGS)
    add = parser.flag_group("load")
    add("--batch-sizes", type=positive, nargs="+", default=[1], help="Sequences that decode together.")
    add("--prompt-tokens", type=positive, default=256, help="Of each sequence.")
    add("--steps", type=positive, default=64, help="Timed steps in a round.")
    add("--rounds", type=positive, default=3, help="The median round is reported.")
    fields = resolve({"speculative_algorithm": "NONE"} | parser.read(arguments), os.environ)
    settings = build(Settings, fields)
    if settings.speculative_algorithm != "NONE" or settings.tp_size > 1:
        raise SettingsError("transformers runs without speculation and on one rank, so Lockstep must too")

    core, _ = steps.start(settings)
    driver = steps.DirectDriver(core)
    peer = TransformersPeer(core.info.settings)
    print(f"{core.info.fingerprint}\nbatch  step ms  peer ms  speed-up")
    with frozen_heap():  # As in a server.
        for batch_size in fields["batch_sizes"]:
            load = steps.Load(batch_size, fields["prompt_tokens"], fields["steps"])
            prompts = [request.input_ids for request in load.requests(core)]
            our_rounds = []
            peer_rounds = []
            for _ in range(fields["rounds"]):
                our_rounds.append(driver.time(load).seconds)
                peer_rounds.append(peer.time_decoding(prompts, load.num_steps))
            ours = statistics.median(our_rounds)
            theirs = statistics.median(peer_rounds)
            print(f"{batch_size:5} {ours * 1e3:8.3f} {theirs * 1e3:8.2f} {theirs / ours:8.2f}x", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
