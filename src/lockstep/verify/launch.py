"""Loading an engine in this process, where arrivals can be tied to steps so that a failure can be run again."""

import logging
import os
from collections.abc import Sequence
from typing import NoReturn

from lockstep.cluster.leader import Leader
from lockstep.engine.core import Core
from lockstep.frontend.text import FrontendSettings, load_text_model
from lockstep.protocol.errors import LockstepError, SelfCheckError
from lockstep.protocol.settings import Settings
from lockstep.startup.device import check_gpu_count, limit_torch_threads, resolve_device
from lockstep.verify.local import Verifier, probe_requests
from lockstep.verify.report import Report

logger = logging.getLogger(__name__)


def verify(settings: Settings, frontend: FrontendSettings, prompts: Sequence[str], max_new_tokens: int) -> Report:
    text = load_text_model(settings, frontend)

    def spell(token: int) -> str:
        return f"{token} {text.tokenizer.token_text(token)!r}" if text.optional_tokenizer else str(token)

    limit_torch_threads(settings)
    if settings.tp_size > 1:
        check_gpu_count(resolve_device(settings))
    leader = Leader(settings, _give_up) if settings.tp_size > 1 else None
    try:
        core = Core(settings, leader)
        return Verifier(core, probe_requests(prompts, text, core.info, max_new_tokens), spell).report()
    except SelfCheckError as error:
        return Report(self_check_error=str(error))
    finally:
        if leader:
            leader.close()


def _give_up(error: LockstepError) -> NoReturn:
    """The main thread may be in a collective that will never return."""
    logger.error("%s", error)
    os._exit(1)
