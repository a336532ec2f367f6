"""The start-up check that speculation and batching give the same bits as plain decoding, on two short requests."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from lockstep.protocol.errors import SelfCheckError
from lockstep.protocol.messages import Request
from lockstep.self_check import trial
from lockstep.self_check.kernels import check_kernels, needs_kernel_check

if TYPE_CHECKING:
    from lockstep.engine.core import Core

_NUM_SAMPLED_TOKENS = 4


def check_decoding(core: "Core") -> None:
    """Call this before the engine serves. The check leaves no trace in the prefix cache or the statistics."""
    settings = core.info.settings
    if settings.skip_self_check or settings.kernel_backend == "reference":  # Its bits may depend on the batch.
        return
    serving_scheduler = core.scheduler
    core.scheduler = core.new_scheduler()
    if needs_kernel_check(core.runner.ops):  # First, since its failure names the kernel.
        check_kernels(core)
    _probe(core, settings.speculative_num_steps or 0)
    core.scheduler = serving_scheduler


def _probe(core: "Core", max_depth: int) -> None:
    forced = trial.forced_request(core.info)
    max_new_tokens = forced.sampling.max_new_tokens
    # The second request is sampled without the bias, so that some of its drafts are rejected.
    unbiased = replace(
        forced.sampling, max_new_tokens=min(_NUM_SAMPLED_TOKENS, max_new_tokens), temperature=1, logit_bias={}
    )
    sampled = replace(forced, id="sampled", sampling=unbiased)

    plain: dict[str, trial.Transcript] = {}
    for request in (forced, sampled):
        (plain[request.id],) = trial.run(core, [replace(request, depth=0)])

    def compare(what: str, requests: list[Request], replies: list[trial.Transcript]) -> None:
        for request, reply in zip(requests, replies, strict=True):
            expected = trial.Transcript(plain[request.id].output[: request.sampling.max_new_tokens])
            difference = trial.Difference.between(expected, reply)
            if difference:
                raise SelfCheckError(f"self-check: {what} is wrong: {difference.describe()}")

    # A reply differs from itself only if it ended in an error.
    compare("plain decoding", [forced, sampled], list(plain.values()))
    for depth in range(1, max_depth + 1):
        num_tokens = min(trial.tokens_for_one_verify_pass(depth), max_new_tokens)
        alone = [replace(trial.with_max_new_tokens(forced, num_tokens), depth=depth)]
        compare(f"speculation at depth {depth}", alone, trial.run(core, alone))
    together = [replace(request, depth=max_depth) for request in (forced, sampled)]
    compare(f"a batch at depth {max_depth}", together, trial.run(core, together))
