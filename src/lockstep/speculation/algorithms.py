"""The drafters, by `--speculative-algorithm`."""

from lockstep.protocol.errors import SettingsError

# Each names a function or class that builds a `Drafter` from a `DrafterRequest`. They are named and not imported, so
# that the command line can check its flag without PyTorch.
DRAFTERS = {
    "NEXTN": "lockstep.speculation.drafters.nextn:NextNDrafter",
    "NGRAM": "lockstep.speculation.drafters:build_ngram_drafter",
    "DSPARK": "lockstep.speculation.drafters.dspark:DsparkDrafter",
    "STANDALONE": "lockstep.speculation.drafters.standalone:StandaloneDrafter",
}


def check_algorithm(algorithm: str) -> None:
    choices = ["AUTO", "NONE", *DRAFTERS]
    if algorithm not in choices:
        raise SettingsError(f"--speculative-algorithm must be one of {', '.join(choices)}, not {algorithm!r}")
