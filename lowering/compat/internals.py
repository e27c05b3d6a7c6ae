"""What only JAX's internals can tell. Each is looked up when it is needed, and a failed probe turns one feature off."""

import copyreg
import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

logger = logging.getLogger("suture")


def probe(otherwise: Any) -> Callable[[Callable[Arguments, Answer]], Callable[Arguments, Answer]]:
    """Makes a function that reads JAX's internals answer `otherwise` under a version where they have moved."""

    def decorate(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
        @functools.wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, KeyError, TypeError) as error:
                logger.info("%s does not work with jax %s: %s", function.__name__, jax.__version__, error)
                return otherwise

        return guarded

    return decorate


def private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


@probe(otherwise=False)
def jax_has_started() -> bool:
    return private("xla_bridge").backends_are_initialized()


@probe(otherwise=True)
def machine_has_nvidia_gpu() -> bool:
    return private("hardware_utils").has_visible_nvidia_gpu()


@probe(otherwise=False)
def has_cudnn() -> bool:
    return private("lib").cuda_versions is not None


@probe(otherwise=None)
def hidden_arguments(lowered: jax.stages.Lowered) -> tuple[list[int], list[Any]] | None:
    """What a module's text leaves out: which arguments it kept, and the constants that its executable carries along.

    None if the executable cannot be kept on disk, as when it calls Python.
    """
    # JAX 0.12 tests this object by identity, yet pickles it by value, so an executable from disk would misbehave.
    if singleton := getattr(private("layout"), "AutoLayoutSingleton", None):
        copyreg.pickle(singleton, lambda _: "AutoLayout")
    lowering = lowered._lowering
    if lowering.compile_args["host_callbacks"]:
        return None
    return sorted(lowering.compile_args["kept_var_idx"]), list(lowering.const_args)


def pruned(traced: Any, wanted: Sequence[bool]) -> tuple[Callable[..., list[Any]], list[bool]]:
    """The part of a closed jaxpr that gives the `wanted` results, as a function, and which arguments it still takes."""
    jaxpr, is_read = importlib.import_module("jax.interpreters.partial_eval").dce_jaxpr(traced.jaxpr, list(wanted))
    return functools.partial(jax.core.eval_jaxpr, jaxpr, traced.consts), is_read


@probe(otherwise=None)
def inlined(jaxpr: Any) -> Any:
    """With each call of a jitted function replaced by its equations. Since 0.11, JAX leaves that until it lowers."""
    core, equations = importlib.import_module("jax.extend.core"), []

    def copy(source: Any, twins: dict[Any, Any]) -> list[Any]:
        def read(variables: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) else twins.get(x, x) for x in variables]

        for each in source.eqns:
            if each.primitive.name == "jit" and not (inner := each.params["jaxpr"]).consts:
                results = copy(inner.jaxpr, dict(zip(inner.jaxpr.invars, read(each.invars))))
            else:
                results = [core.Var(y.aval) for y in each.outvars]
                equations.append(each.replace(invars=read(each.invars), outvars=results))
            twins.update(zip(each.outvars, results))
        return read(source.outvars)

    return jaxpr.replace(outvars=copy(jaxpr, {}), eqns=equations, debug_info=jaxpr.debug_info.with_unknown_names())
