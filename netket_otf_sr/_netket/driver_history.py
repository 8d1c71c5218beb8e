"""The momentum in the state dict of `VMC_SR` and `Infidelity_SR`, in NetKet's two layouts.

The entries have the same structure and dtypes before and after the first step, as NetKet's
checkpointers require.
"""

import jax
import jax.numpy as jnp
from flax import serialization
from jax.flatten_util import ravel_pytree

from netket_otf_sr._linalg.types import PyTree, StateDict
from netket_otf_sr._netket.internals import UPDATE_KEY, split_complex_leaves
from netket_otf_sr._netket.parameter_spec import get_leaf_names
from netket_otf_sr._solve.history import History

MARCH_KEY = "_march"
"""MARCH's sums, which NetKet's drivers do not have."""
HISTORY_KEYS = UPDATE_KEY, MARCH_KEY


def serialize_history(
    history: History | None, parameters: PyTree, *, is_flat: bool, adaptive: bool
) -> StateDict:
    """Return the entries for `history`, of which None is zero.

    Args:
        history: The momentum.
        parameters: Those of the driver's state.
        is_flat: Whether the update is one vector, as NetKet stores it unless `on_the_fly`.
        adaptive: Whether to include MARCH's sums.
    """
    arrays = convert_history_to_arrays(history, parameters)
    update, _ = split_complex_leaves(arrays.pop("update"))
    entries = {UPDATE_KEY: ravel_pytree(update)[0] if is_flat else update}
    return serialization.to_state_dict(entries | ({MARCH_KEY: arrays} if adaptive else {}))


def restore_history(stored: StateDict, parameters: PyTree) -> History | None:
    """Invert `serialize_history` for either layout. The result holds NumPy arrays."""
    if (update := stored.get(UPDATE_KEY)) is None:
        return None
    template, join_parts = split_complex_leaves(parameters)
    if isinstance(update, dict):
        update = serialization.from_state_dict(template, update)
    (vector, _), (expected, unravel) = ravel_pytree(update), ravel_pytree(template)
    if vector.size != expected.size:
        raise ValueError(
            f"The momentum is for another model: it has {vector.size} real entries, and the "
            f"parameters have {expected.size}."
        )
    update = serialization.to_state_dict(join_parts(unravel(vector.astype(expected.dtype))))
    sums = stored.get(MARCH_KEY) or serialization.to_state_dict(
        convert_history_to_arrays(None, parameters)
    )
    return jax.device_get(convert_arrays_to_history(sums | {"update": update}, parameters))


def convert_history_to_arrays(history: History | None, parameters: PyTree) -> dict[str, PyTree]:
    """Return the fields of `history`, as trees like `parameters`. None is zero."""
    leaves, structure = jax.tree.flatten(parameters)
    history = history or History(
        (), list(map(jnp.zeros_like, leaves)), [jnp.zeros(x.shape) for x in leaves], jnp.zeros(())
    )
    return {
        "update": jax.tree.unflatten(structure, history.update),
        "changes": jax.tree.unflatten(structure, [jnp.asarray(x, float) for x in history.changes]),
        "count": jnp.asarray(history.count, float),
    }


def convert_arrays_to_history(stored: StateDict, parameters: PyTree) -> History:
    """Invert `convert_history_to_arrays`, given the state dict of its result."""
    update, changes = (
        jax.tree.leaves(serialization.from_state_dict(parameters, stored[name]))
        for name in ("update", "changes")
    )
    names = tuple(get_leaf_names(jax.tree.structure(parameters)))
    return History(names, update, changes, stored["count"])
