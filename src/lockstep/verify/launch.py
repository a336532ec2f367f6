"""Loading the engine that `lockstep verify` checks.

It runs in this process, so that requests can arrive at chosen steps and a failure can be repeated.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from lockstep.cluster.leader import Leader
from lockstep.cluster.watchdog import StartWatchdog
from lockstep.engine.core import Core
from lockstep.frontend.text import FrontendSettings, load_text_model
from lockstep.protocol.errors import LockstepError, SelfCheckError
from lockstep.protocol.settings import Settings
from lockstep.startup.device import prepare_rank_process
from lockstep.verify.local import Verifier, probe_requests
from lockstep.verify.report import Report

logger = logging.getLogger(__name__)


def verify(settings: Settings, frontend: FrontendSettings, prompts: Sequence[str], max_new_tokens: int) -> Report:
    # Pages from the disk would warm the runs that are meant to be cold.
    settings = replace(settings, hicache_storage_backend=None, hicache_storage_path=None, hicache_storage_size=None)
    text = load_text_model(settings, frontend)

    def spell(token: int) -> str:
        if not text.optional_tokenizer:
            return str(token)
        return f"{token} {text.tokenizer.token_text(token)!r}"

    watchdog = StartWatchdog(settings, frontend.watchdog_timeout)
    leader = None
    try:
        with watchdog.running(on_hang=_give_up, on_tick=lambda: None):
            prepare_rank_process(settings)
            if settings.world_size > 1:
                leader = Leader(settings, _give_up, watchdog)
            core = Core(settings, leader)
            if leader:
                leader.finish_start()
        probes = probe_requests(prompts, text, core.info, max_new_tokens)
        return Verifier(core, probes, spell).report()
    except SelfCheckError as error:
        return Report(self_check_error=str(error))
    finally:
        if leader:
            leader.close()


def _give_up(error: LockstepError) -> NoReturn:
    """End the process at once, since the main thread may be in a collective that will never return."""
    logger.error("%s", error)
    os._exit(1)
