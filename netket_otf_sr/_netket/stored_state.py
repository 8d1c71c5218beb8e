"""Fits the stored form of a variational state to the state that it is loaded into."""

import warnings

import jax
import netket as nk
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from netket_otf_sr._linalg.types import StateDict
from netket_otf_sr._netket.internals import OPERATOR_KEY
from netket_otf_sr._netket.parameter_spec import require_same_model


def adapt_stored_state(stored: StateDict, vstate: nk.vqs.VariationalState, name: str) -> StateDict:
    """Return `stored` with the settings of `vstate`, and with chains that fit its sampler.

    Args:
        stored: The Flax state dict of a variational state.
        vstate: The state that it is loaded into. It is not modified.
        name: The checkpoint's path, for messages.

    Raises:
        ValueError: `stored` is for another model or another Hilbert space.
    """
    current = serialization.to_state_dict(vstate)
    variables = (omit_operator(x)["variables"] for x in (stored, current))
    require_same_model(name, *(flatten_dict(x, sep="/") for x in variables))
    settings = current.keys() & {"n_samples", "n_discard_per_chain", "chunk_size"}
    adapted = stored | {key: current[key] for key in settings}
    if "diagonal" in current and "diagonal" in stored:
        adapted["diagonal"] = adapt_stored_state(stored["diagonal"], vstate.diagonal, name)
    if "sampler_state" not in current:
        return adapted
    sampler_state = stored.get("sampler_state", {})
    shapes, current_shapes = _get_shapes(sampler_state), _get_shapes(current["sampler_state"])
    if shapes != current_shapes:
        adapted["sampler_state"] = serialization.to_state_dict(vstate.sampler_state)
        if jax.process_index() == 0:
            warnings.warn(
                f"The chains in {name} do not fit the sampler, which keeps its own. Their arrays "
                f"have the shapes {shapes}, and the sampler's have {current_shapes}.",
                stacklevel=3,
            )
    elif "σ" in sampler_state and not _contains(vstate.hilbert, sampler_state["σ"]):
        raise ValueError(
            f"{name} is for another Hilbert space: its chains hold configurations that are not "
            f"in {vstate.hilbert}."
        )
    return adapted


def omit_operator(stored: StateDict) -> StateDict:
    """Return a state's state dict without the operator applied to it, which msgpack rejects."""
    variables = {key: x for key, x in stored["variables"].items() if key != OPERATOR_KEY}
    return stored | {"variables": variables}


def _get_shapes(state_dict: StateDict) -> dict[str, tuple[int, ...]]:
    return {key: np.shape(x) for key, x in flatten_dict(state_dict, sep="/").items()}


def _contains(hilbert: nk.hilbert.AbstractHilbert, configurations: np.ndarray) -> bool:
    """Whether all `configurations` have the local values and obey the constraints of `hilbert`."""
    if isinstance(hilbert, nk.hilbert.HomogeneousHilbert):
        indices = np.asarray(hilbert.states_to_local_indices(configurations))
        values = hilbert.local_indices_to_states(indices.clip(0, hilbert.local_size - 1))
        return np.array_equal(values, configurations) and (
            not hilbert.constrained or bool(np.all(hilbert.constraint(configurations)))
        )
    if isinstance(hilbert, nk.hilbert.DoubledHilbert):
        return _contains(hilbert.physical, configurations.reshape(-1, hilbert.physical.size))
    if isinstance(hilbert, nk.hilbert.TensorHilbert):
        offsets = np.cumsum([subspace.size for subspace in hilbert.subspaces])
        return all(map(_contains, hilbert.subspaces, np.split(configurations, offsets[:-1], -1)))
    return True
