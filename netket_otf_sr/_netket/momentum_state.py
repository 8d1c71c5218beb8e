"""The momentum of an `SR`, and the run and the step that it belongs to."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import jax
import netket as nk
from flax import serialization

from netket_otf_sr._linalg.types import StateDict
from netket_otf_sr._netket.internals import ActiveRun
from netket_otf_sr._solve.history import History

FORMAT = 2
PER_LEAF_FIELDS = "names", "update", "changes"


@dataclass(frozen=True)
class MomentumState:
    """The result of the latest call of an `SR`. A field is None where it is unknown."""

    history: History | None = None
    """The history after that call. None means zero momentum."""
    step: int | None = None
    is_missing: bool = False
    """Whether the run has momentum that is not in `history`."""
    previous_history: History | None = None
    """The history before that call, from which a repeated step starts."""
    parameters: list[jax.Array] | None = None
    """The parameter leaves at that call. Their identity shows whether its update was applied."""
    vstate: weakref.ref | None = None
    driver: weakref.ref | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Drop the weak references, which cannot be pickled. The copy accepts any state."""
        return vars(self) | {"vstate": None, "driver": None}

    def select_for_call(
        self, vstate: nk.vqs.VariationalState, step: int | None, run: ActiveRun
    ) -> "MomentumState":
        """Return the state whose `history` a call with `vstate` at `step` starts from."""
        if self.history is None and not self.is_missing:
            return self
        is_other_state = self.vstate is not None and self.vstate() is not vstate
        is_other_driver = self.driver and run.driver is not None and not self.belongs_to(run.driver)
        is_earlier = step is not None and self.step is not None and step < self.step
        if step == 0 and (is_other_state or is_other_driver or is_earlier or self.is_missing):
            return MomentumState()
        if is_other_state or is_earlier:
            return replace(self, is_missing=True)
        if self.is_pending(vstate, step) or (self.has_called(step) and run.is_retry):
            return MomentumState(self.previous_history)
        return self

    def record_call(
        self,
        history: History | None,
        vstate: nk.vqs.VariationalState,
        step: int | None,
        run: ActiveRun,
    ) -> "MomentumState":
        """Return the state after a call that started from this one and computed `history`."""
        return MomentumState(
            history,
            step,
            previous_history=self.history,
            parameters=jax.tree.leaves(vstate.parameters),
            vstate=weakref.ref(vstate),
            driver=None if run.driver is None else weakref.ref(run.driver),
        )

    def belongs_to(self, driver: object) -> bool:
        """Whether `driver` made the latest call."""
        return self.driver is not None and self.driver() is driver

    def has_called(self, step: int | None) -> bool:
        """Whether the latest call was at `step`."""
        return self.parameters is not None and step is not None and bool(step == self.step)

    def is_pending(self, vstate: nk.vqs.VariationalState, step: int | None) -> bool:
        """Whether the latest call was at `step`, and its update has not been applied."""
        ids = list(map(id, jax.tree.leaves(vstate.parameters)))
        return self.has_called(step) and ids == list(map(id, self.parameters or ()))

    def to_state_dict(self) -> StateDict:
        """Return the format and, unless it is missing, the history."""
        if self.is_missing:
            return {"format": FORMAT}
        names = *PER_LEAF_FIELDS, "count"
        fields = self.history and {name: getattr(self.history, name) for name in names}
        return serialization.to_state_dict({"format": FORMAT, "history": fields})

    @staticmethod
    def from_state_dict(stored: object) -> "MomentumState":
        """Invert `to_state_dict`, for the current format and all earlier ones."""
        if not (isinstance(stored, dict) and "format" in stored):
            raise ValueError("This is not the state of an otf.SR.")
        if stored["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"The state of SR has format {stored['format']}, and this release reads formats "
                f"up to {FORMAT}. Upgrade netket_otf_sr."
            )
        if (fields := stored.get("history")) is None:
            return MomentumState(is_missing="history" not in stored)
        names, update, changes = (
            [fields[name][str(k)] for k in range(len(fields["names"]))] for name in PER_LEAF_FIELDS
        )
        return MomentumState(History(tuple(names), update, changes, fields["count"]))
