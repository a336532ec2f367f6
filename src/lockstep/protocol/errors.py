"""The errors that bad input raises. Each message names the cause."""


class LockstepError(Exception):
    """Base of every error that Lockstep raises on purpose."""


class SettingsError(LockstepError, ValueError):
    """A flag, or a combination of flags, cannot be served."""


class CheckpointError(LockstepError):
    """A model's files are missing, damaged or of an unsupported kind."""


class CapacityError(LockstepError):
    """The device has too little memory for the model and its cache."""


class RequestError(LockstepError, ValueError):
    """A request is invalid. Other requests are unaffected."""


class PriorityError(RequestError):
    """A request names a priority, and the operator has ruled those out."""


class EngineError(LockstepError):
    """The engine failed or has stopped."""


class OverloadError(LockstepError):
    """The queue is full. The request was not started and can be sent again."""


class SelfCheckError(EngineError):
    """The engine computes something other than it should on this machine, and so refuses to serve."""
