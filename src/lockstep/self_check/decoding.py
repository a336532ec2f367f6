"""Speculative and batched decoding against plain decoding, bit for bit, on a short probe."""

from copy import deepcopy
from typing import TYPE_CHECKING

from msgspec.structs import replace

from lockstep.protocol.errors import SelfCheckError
from lockstep.protocol.messages import Request
from lockstep.self_check import trial

if TYPE_CHECKING:
    from lockstep.engine.core import Core

_NUM_FREE_TOKENS = 4


def check_decoding(core: "Core") -> None:
    """On an engine that has served nothing yet, and that afterwards looks as if it still had not."""
    settings = core.info.settings
    if settings.skip_self_check or settings.kernel_backend == "reference":  # That back end promises nothing.
        return
    untouched = deepcopy(core.scheduler)
    _probe(core, settings.speculative_num_steps or 0)
    core.scheduler = untouched


def _probe(core: "Core", max_depth: int) -> None:
    forced = trial.forced_request(core.info)
    num_tokens = forced.sampling.max_new_tokens
    # Sampled with no bias, so that drafts are rejected too.
    free = replace(_limited(forced, min(_NUM_FREE_TOKENS, num_tokens)), id="free")
    free = replace(free, sampling=replace(free.sampling, temperature=1, logit_bias={}))
    plain = {request.id: trial.run(core, [replace(request, depth=0)])[0] for request in (forced, free)}

    def compare(what: str, requests: list[Request], replies: list[trial.Transcript]) -> None:
        for request, reply in zip(requests, replies, strict=True):
            expected = trial.Transcript(plain[request.id].output[: request.sampling.max_new_tokens])
            if difference := trial.Difference.between(expected, reply):
                raise SelfCheckError(f"self-check: {what} is wrong: {difference.describe()}")

    compare("plain decoding", [forced, free], list(plain.values()))
    for depth in range(1, max_depth + 1):  # The prefill's token, then one whole verify pass.
        alone = [replace(_limited(forced, min(depth + 2, num_tokens)), depth=depth)]
        compare(f"speculation at depth {depth}", alone, trial.run(core, alone))
    together = [replace(request, depth=max_depth) for request in (forced, free)]
    compare(f"a batch at depth {max_depth}", together, trial.run(core, together))


def _limited(request: Request, max_new_tokens: int) -> Request:
    return replace(request, sampling=replace(request.sampling, max_new_tokens=max_new_tokens))
