"""Slow cases of one kind take turns, which keeps the suite short. TORCH_MARLIN_TEST_EVERYTHING=1 runs them all."""

import os

EVERYTHING = os.environ.get("TORCH_MARLIN_TEST_EVERYTHING") == "1"


def share(cases, turns, turn=0):
    return list(cases) if EVERYTHING else list(cases)[turn % turns :: turns]
