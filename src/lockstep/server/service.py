"""The server's settings, and the state that its routes share."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from lockstep.frontend.frontend import Frontend
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import flag
from lockstep.server import sites
from lockstep.server.metrics import Metrics
from lockstep.system.logs import LOG_LEVELS


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 30000
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] | None = None
    allowed_hosts: Sequence[str] | None = None
    served_model_name: str | None = None
    weight_version: str = "default"
    enable_metrics: bool = False
    enable_cache_report: bool = False
    stream_interval: int = 1
    stream_keep_alive: float = 10.0
    incremental_streaming_output: bool = False
    drain_timeout: float = 120.0
    log_level_http: str = "warning"

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise SettingsError(f"--port must be from 0 to 65535, not {self.port}")
        for name in ("api_key", "admin_api_key"):
            key = getattr(self, name)
            if key is not None and not key.strip():  # An unset shell variable, most likely.
                raise SettingsError(f"{flag(name)} must not be empty")
            if key and (key != key.strip() or not key.isprintable()):
                raise SettingsError(f"{flag(name)} has a control character or outer space, which no client can send")
        sites.read_origins(self.cors_origins or ())
        sites.read_hosts(self.allowed_hosts or ())
        if not self.stream_keep_alive >= 0:
            raise SettingsError(f"--stream-keep-alive must not be negative, not {self.stream_keep_alive}")
        if self.stream_interval < 1:
            raise SettingsError(f"--stream-interval must be at least 1, not {self.stream_interval}")
        if not self.drain_timeout >= 0:
            raise SettingsError(f"--drain-timeout must not be negative, not {self.drain_timeout}")
        if self.log_level_http not in LOG_LEVELS:
            raise SettingsError(f"--log-level-http must be one of {', '.join(LOG_LEVELS)}, not {self.log_level_http!r}")


Phase = Literal["starting", "serving", "draining", "stopping"]
ALL_PHASES: tuple[Phase, ...] = get_args(Phase)
RUNNING_PHASES: tuple[Phase, ...] = ("serving", "draining")


class Service:
    def __init__(self, frontend: Frontend, settings: ServerSettings, model_name: str) -> None:
        self.frontend = frontend
        self.settings = settings
        self.model_name = model_name
        self.phase: Phase = "starting"
        self.created = int(time.time())
        frontend.rollouts.name_first_version(settings.weight_version)
        self.metrics = Metrics(frontend, model_name) if settings.enable_metrics else None
        if self.metrics:
            frontend.observers.append(self.metrics)
