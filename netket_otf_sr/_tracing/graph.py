"""A jaxpr as a graph of operations on values, each of which has an integer id."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._tracing import internals
from netket_otf_sr._tracing.internals import Aval, Equation, Jaxpr, is_concrete


@dataclass(frozen=True, eq=False)
class Node:
    """One operation, with the ids of its inputs and outputs."""

    equation: Equation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The equation's results, and then the new version of each mutable array among its inputs."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def defined_ids(self) -> set[int]:
        return set(self.outputs)

    @property
    def is_opaque(self) -> bool:
        """Whether it may run operations that `get_bodies` cannot show."""
        return internals.hides_operations(self.equation)

    def get_bodies(self) -> Iterator["Graph"]:
        """The graphs nested in an operation such as `cond`."""
        return map(Graph.from_jaxpr, internals.get_nested_jaxprs(self.equation))

    def apply(self, arguments: Sequence[Array], **changes: Any) -> Sequence[Array]:
        """Evaluate the operation, with `changes` overriding its parameters."""
        refs = (arguments[k] for k in internals.get_ref_indices(self.equation))
        return [*internals.bind(self.equation, arguments, changes), *refs]

    def apply_with_solver(
        self, evaluate: Callable[..., Sequence[Array]], arguments: Sequence[Array]
    ) -> Sequence[Array]:
        """Apply a `custom_linear_solve`, running `evaluate(graph, *inputs)` for its solver."""
        changes = internals.get_rewritten_solver_params(
            self.equation, lambda x: partial(evaluate, Graph.from_jaxpr(x))
        )
        return self.apply(arguments, **changes)


Apply = Callable[[Node, Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """A `scan` whose body is part of the graph, and reads outer values by their own ids."""

    nodes: tuple[Node, ...]
    carries: tuple[tuple[int, int, int, int], ...]
    """Per carry, its ids before the loop, before a step, after a step and after the loop."""
    slices: tuple[tuple[int, int], ...]
    """Per scanned input, the ids of the whole array and of one step's slice."""
    stacks: tuple[tuple[int, int], ...]
    """Per stacked output, the ids of one step's result and of the whole array."""

    @cached_property
    def inner_ids(self) -> set[int]:
        arguments = {carry[1] for carry in self.carries} | {v for _, v in self.slices}
        return arguments.union(*(node.defined_ids for node in self.nodes))

    @property
    def defined_ids(self) -> set[int]:
        return self.inner_ids.union(self.outputs)

    def prune(self, requested_ids: set[int]) -> "Loop":
        """Remove the operations that `requested_ids`, inner or outer, do not depend on."""
        stacks = tuple(stack for stack in self.stacks if stack[1] in requested_ids)
        needed, size = (requested_ids & self.inner_ids) | {v for v, _ in stacks}, -1
        while len(needed) > size:
            size = len(needed)
            carries = tuple(c for c in self.carries if c[1] in needed or c[3] in requested_ids)
            needed.update(c[2] for c in carries)
            nodes = _select_ancestors(self.nodes, needed)
        slices = tuple(pair for pair in self.slices if pair[1] in needed)
        inputs = (needed - self.inner_ids) | {x[0] for x in (*carries, *slices)}
        outputs = tuple(x[-1] for x in (*carries, *stacks))
        return Loop(self.equation, tuple(sorted(inputs)), outputs, nodes, carries, slices, stacks)

    def run(
        self,
        environment: dict[int, Array],
        requested_ids: set[int],
        offsets: Mapping[int, Array],
        apply: Apply,
    ) -> dict[int, Array]:
        """Evaluate the loop.

        Args:
            environment: The outer values, by id.
            requested_ids: The inner values to return, among others.
            offsets: As in `Graph.evaluate`.
            apply: As in `Graph.evaluate`.

        Returns:
            The loop's outputs, and the requested inner values stacked over the steps, by id.
        """

        def step(
            carried: list[Array], sliced: Sequence[dict[int, Array]]
        ) -> tuple[list[Array], dict[int, Array]]:
            local = environment | sliced[0] | dict(zip(carry_ids, carried, strict=True))
            _evaluate_nodes(self.nodes, local, requested_ids, sliced[1], apply)
            results = {v: local[v] for v in requested_ids & self.inner_ids}
            results |= {outer: local[v] for v, outer in self.stacks}
            return [local[c[2]] for c in self.carries], results

        carry_ids = [c[1] for c in self.carries]
        sliced = {v: environment[outer] for outer, v in self.slices}
        inner_offsets = {v: x for v, x in offsets.items() if v in self.inner_ids}
        options = {name: self.params[name] for name in ("length", "reverse", "unroll")}
        initial = [environment[c[0]] for c in self.carries]
        carried, results = jax.lax.scan(step, initial, (sliced, inner_offsets), **options)
        return results | dict(zip((c[3] for c in self.carries), carried, strict=True))


@dataclass(eq=False)
class Graph:
    """A jaxpr with its calls inlined. `types[v]` has the shape and dtype of the value with id v."""

    types: list[Aval] = field(default_factory=list)
    steps: list[tuple[int, ...]] = field(default_factory=list)
    """Per value, the lengths of its enclosing loops. `evaluate` prepends these to its shape."""
    constants: dict[int, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    sample_input_count: int = 1
    """In a model's graph, this many trailing inputs are batches, and the others are variables."""

    @property
    def sample_inputs(self) -> list[int]:
        return self.inputs[-self.sample_input_count :]

    @staticmethod
    def trace(function: Callable[..., Any], *arguments: object) -> "Graph":
        return Graph.from_jaxpr(jax.make_jaxpr(function)(*arguments))

    @staticmethod
    def from_jaxpr(
        jaxpr: Jaxpr, primal_only: bool = False, kept_calls: Container[str] = ()
    ) -> "Graph":
        """Convert `jaxpr`.

        Args:
            jaxpr: Open or closed.
            primal_only: Whether functions with custom derivatives are inlined too.
            kept_calls: Names of JAX's own jitted functions, which are not inlined.
        """
        builder = _GraphBuilder(graph := Graph(), primal_only, kept_calls)
        graph.inputs = [builder.declare_value(v.aval) for v in jaxpr.invars]
        graph.outputs = builder.inline(jaxpr, graph.inputs)
        graph.nodes = _select_ancestors(builder.scopes[0], set(graph.outputs))
        return graph

    def extract(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Graph":
        """Return the part that computes `outputs`, without the operations that define `inputs`."""
        given = set(inputs)
        nodes = [node for node in self.nodes if given.isdisjoint(node.outputs)]
        selected = _select_ancestors(nodes, set(outputs))
        return replace(self, nodes=selected, inputs=list(inputs), outputs=list(outputs))

    def walk(self, nodes: Sequence[Node] | None = None) -> Iterator[Node]:
        """Yield all operations, including those in loop bodies."""
        for node in self.nodes if nodes is None else nodes:
            yield node
            if isinstance(node, Loop):
                yield from self.walk(node.nodes)

    def is_constant(self, v: int) -> bool:
        needed = {v}
        _select_ancestors(self.nodes, needed)
        return needed.isdisjoint(self.inputs) and not self.steps[v]

    def evaluate(
        self,
        arguments: Sequence[Array],
        values: Sequence[int],
        offsets: Mapping[int, Array] | None = None,
        apply: Apply = Node.apply,
    ) -> list[Array]:
        """Compute `values`, running only the operations that they depend on.

        Args:
            arguments: Arrays for the leading inputs. Unused trailing inputs may be omitted.
            values: The ids of the values to compute.
            offsets: Arrays to add to intermediate values, by id, shaped like the results.
            apply: Evaluates one operation.

        Returns:
            Per id v in `values`, an array of shape `steps[v] + types[v].shape`.
        """
        environment = self.constants | dict(zip(self.inputs, arguments, strict=False))
        _evaluate_nodes(
            _select_ancestors(self.nodes, set(values)),
            environment,
            set(values),
            offsets or {},
            apply,
        )
        return [jnp.asarray(environment[v]) for v in values]


def _select_ancestors(nodes: Sequence[Node], needed: set[int]) -> tuple[Node, ...]:
    """Return the operations that the ids in `needed` depend on, and add their inputs to it."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.defined_ids):
            kept.append(node.prune(needed) if isinstance(node, Loop) else node)
            needed.update(kept[-1].inputs)
    return tuple(reversed(kept))


def _evaluate_nodes(
    nodes: Sequence[Node],
    environment: dict[int, Array],
    requested_ids: set[int],
    offsets: Mapping[int, Array],
    apply: Apply,
) -> None:
    for node in nodes:
        if isinstance(node, Loop):
            environment |= node.run(environment, requested_ids, offsets, apply)
            continue
        results = apply(node, [environment[v] for v in node.inputs])
        for v, result in zip(node.outputs, results, strict=True):
            environment[v] = result + offsets[v] if v in offsets else result


@dataclass
class _GraphBuilder:
    """Builds a graph, merging equal pure operations and hoisting invariant ones out of loops.

    Each access to a mutable array defines a new version of it, so a read depends on earlier writes.
    """

    graph: Graph
    primal_only: bool
    kept_calls: Container[str]
    scopes: list[list[Node]] = field(default_factory=lambda: [[]])
    """The operations so far: at the top level, and then in each open loop."""
    ids_by_key: dict[Hashable, Any] = field(default_factory=dict)
    latest_versions: dict[int, int] = field(default_factory=dict)
    """Maps the first id of each mutable array to its latest."""

    def declare_value(self, aval: Aval, steps: tuple[int, ...] = ()) -> int:
        self.graph.types.append(aval)
        self.graph.steps.append(steps)
        return len(self.graph.types) - 1

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[int], steps: tuple[int, ...] = ()) -> list[int]:
        """Add `jaxpr`, applied to `inputs` in loops of lengths `steps`. Return its output ids."""
        jaxpr, constants = internals.unpack_jaxpr(jaxpr)
        ids = dict(zip(jaxpr.invars, inputs, strict=True))
        for k, v in enumerate(jaxpr.constvars):
            if constants:
                ids[v] = self._add_constant(v.aval, constants[k])
            else:
                ids[v] = self.declare_value(v.aval)

        def get_id(v: Any) -> int:
            return self._add_constant(v.aval, v.val) if internals.is_literal(v) else ids[v]

        for equation in jaxpr.eqns:
            arguments = tuple(get_id(v) for v in equation.invars)
            body = internals.get_called_jaxpr(equation, self.primal_only)
            if self.kept_calls and internals.get_builtin_call_name(equation) in self.kept_calls:
                results = self._add_operation(equation, arguments)
            elif body is not None:
                results = self.inline(body, arguments, steps)
            elif equation.primitive.name == "scan" and not internals.get_ref_indices(equation):
                results = self._add_loop(equation, arguments, steps)
            elif equation.effects or internals.get_ref_indices(equation):
                results = self._add_effectful_operation(equation, arguments, steps)
            else:
                results = self._add_operation(equation, arguments)
            ids.update(zip(equation.outvars, results, strict=True))
        return [get_id(v) for v in jaxpr.outvars]

    def _add_constant(self, aval: Aval, value: Any) -> int:
        is_opaque = internals.is_ref(aval) or jnp.issubdtype(aval.dtype, jax.dtypes.extended)
        is_comparable = is_concrete(value) and not is_opaque
        key = aval, np.asarray(value).tobytes() if is_comparable else id(value)
        if key not in self.ids_by_key:
            self.ids_by_key[key] = self.declare_value(aval)
            self.graph.constants[self.ids_by_key[key]] = value
        return self.ids_by_key[key]

    def _add_operation(self, equation: Equation, inputs: tuple[int, ...]) -> list[int]:
        key = equation.primitive, inputs, tuple(map(_make_hashable, equation.params.items()))
        if key not in self.ids_by_key:
            steps = max((self.graph.steps[v] for v in inputs), key=len, default=())
            self.ids_by_key[key] = [self.declare_value(v.aval, steps) for v in equation.outvars]
            self.scopes[len(steps)].append(Node(equation, inputs, tuple(self.ids_by_key[key])))
        return self.ids_by_key[key]

    def _add_effectful_operation(
        self, equation: Equation, inputs: tuple[int, ...], steps: tuple[int, ...]
    ) -> list[int]:
        refs = [inputs[k] for k in internals.get_ref_indices(equation)]
        results = [self.declare_value(v.aval, steps) for v in equation.outvars]
        versions = [self.declare_value(self.graph.types[v], steps) for v in refs]
        inputs = tuple(self.latest_versions.get(v, v) for v in inputs)
        self.scopes[-1].append(Node(equation, inputs, (*results, *versions)))
        self.latest_versions.update(zip(refs, versions, strict=True))
        return results

    def _add_loop(
        self, equation: Equation, inputs: tuple[int, ...], steps: tuple[int, ...]
    ) -> list[int]:
        body, body_steps = equation.params["jaxpr"], (*steps, equation.params["length"])
        n_consts, n_carries = internals.count_scan_operands(equation)
        varying = [self.declare_value(aval, body_steps) for aval in body.in_avals[n_consts:]]
        self.scopes.append([])
        results = self.inline(body, [*inputs[:n_consts], *varying], body_steps)
        outputs = [self.declare_value(v.aval, steps) for v in equation.outvars]
        carries = tuple(zip(inputs[n_consts:], varying, results, outputs[:n_carries], strict=False))
        slices = tuple(zip(inputs[n_consts:], varying, strict=True))[n_carries:]
        stacks = tuple(zip(results, outputs, strict=True))[n_carries:]
        nodes = tuple(self.scopes.pop())
        self.scopes[-1].append(
            Loop(equation, inputs, tuple(outputs), nodes, carries, slices, stacks)
        )
        return outputs


def _make_hashable(parameter: tuple[str, Any]) -> Hashable:
    """Replace an unhashable parameter, such as a list, by a key that equals no other."""
    try:
        hash(parameter)
    except TypeError:
        return object()
    return parameter
