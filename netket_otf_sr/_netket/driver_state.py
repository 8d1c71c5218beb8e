"""Adds the momentum of an `SR` to its driver's Flax state dict, from which NetKet omits it.

The entry contains only arrays, with the same structure and dtypes before and after the first step.
NetKet's checkpointers require that of all state that they restore.
"""

from dataclasses import replace

import netket as nk
from flax import serialization

from netket_otf_sr._linalg.types import StateDict
from netket_otf_sr._netket.driver_history import (
    convert_arrays_to_history,
    convert_history_to_arrays,
)
from netket_otf_sr._netket.internals import MOMENTUM_KEY, get_active_run
from netket_otf_sr._netket.momentum_state import MomentumState
from netket_otf_sr._netket.preconditioner import SR, copy_with_momentum, uses_momentum


def select_momentum(driver: nk.driver.VMC) -> MomentumState:
    """Return the momentum that the next call of the driver's `SR` starts from."""
    momentum = driver.preconditioner._momentum_state
    return momentum.select_for_call(driver.state, driver.step_count, get_active_run(driver))


def serialize_momentum(driver: nk.driver.VMC) -> StateDict:
    """Return the entries to add to the state dict of any NetKet driver."""
    sr = getattr(driver, "preconditioner", None)
    if not isinstance(sr, SR) or (momentum := select_momentum(driver)).is_missing:
        return {}
    if momentum.history is None and not uses_momentum(sr):
        return {MOMENTUM_KEY: None}
    arrays = convert_history_to_arrays(momentum.history, driver.state.parameters)
    return {MOMENTUM_KEY: serialization.to_state_dict(arrays)}


def restore_momentum(driver: nk.driver.VMC, stored: StateDict) -> None:
    """Restore the momentum in the state dict `stored`, after Flax has restored `driver` from it.

    It replaces `driver.preconditioner` by a copy, and does nothing unless that is an `SR`.
    """
    sr = getattr(driver, "preconditioner", None)
    if not isinstance(sr, SR):
        return
    momentum = MomentumState()
    if (arrays := stored.get(MOMENTUM_KEY)) is not None:
        momentum = MomentumState(convert_arrays_to_history(arrays, driver.state.parameters))
    elif sr._momentum_state.history is None and not uses_momentum(sr):
        return
    elif MOMENTUM_KEY not in stored:
        if sr._momentum_state.history is not None and sr._momentum_state.step is None:
            return  # The SR was restored separately.
        momentum = MomentumState(is_missing=True)
    driver.preconditioner = copy_with_momentum(sr, replace(momentum, step=driver.step_count))
