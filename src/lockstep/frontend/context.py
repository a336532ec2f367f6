"""A full context: how long a reply may be, and the error that tells an agent to shorten its conversation."""

from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import EngineInfo


class ContextOverflowError(RequestError):
    """A request does not fit the context.

    Clients recognise this error by its words. Claude Code reads the counts in "prompt is too long: N tokens > M
    maximum". It, opencode and LiteLLM also know "requested token count exceeds the model's maximum context length".
    """

    code = "context_length_exceeded"  # OpenAI's.

    def __init__(self, problem: str, info: EngineInfo, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens  # A lower bound, for a prompt that was too long to be worth counting.
        self.max_tokens = info.max_request_tokens  # Of a prompt and its reply together.
        limit = f"the model's maximum context length of {self.max_tokens} tokens"
        if self.max_tokens != info.settings.context_length:
            limit += ", which is the size of the cache pool (--max-total-tokens)"
        super().__init__(f"{problem}. Requested token count exceeds {limit}")


def prompt_too_long(info: EngineInfo, num_tokens: int) -> ContextOverflowError:
    problem = f"prompt is too long: {num_tokens} tokens > {info.max_request_tokens - 1} maximum"
    return ContextOverflowError(problem, info, num_tokens)


def text_too_long(info: EngineInfo, num_chars: int, min_tokens: int) -> ContextOverflowError:
    problem = (
        f"prompt is too long: {min_tokens} tokens > {info.max_request_tokens - 1} maximum. "
        f"That count is a lower bound, since its {num_chars} characters cannot fit"
    )
    return ContextOverflowError(problem, info, min_tokens)


def reply_limit(info: EngineInfo, num_prompt_tokens: int, params: SamplingParams, *, may_shorten: bool) -> int:
    """The most tokens that a reply may have. With `may_shorten`, that can be fewer than it asks for."""
    num_free_tokens = info.max_request_tokens - num_prompt_tokens
    wanted = params.max_new_tokens
    if num_free_tokens < 0 or (num_free_tokens == 0 and wanted != 0):
        raise prompt_too_long(info, num_prompt_tokens)
    if wanted is not None and wanted <= num_free_tokens:
        return wanted

    def no_room(field: str, value: int) -> ContextOverflowError:
        problem = f"{field} is {value}, but the prompt's {num_prompt_tokens} tokens leave room for {num_free_tokens}"
        return ContextOverflowError(problem, info, num_prompt_tokens)

    if wanted is not None and not may_shorten:
        raise no_room("max_new_tokens", wanted)
    if params.min_new_tokens > num_free_tokens:
        raise no_room("min_new_tokens", params.min_new_tokens)
    return num_free_tokens
