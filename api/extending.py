"""Rules for a user's own ops. They hold for the whole process, and take the place of Suture's own."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from . import lowering
from .graph.errors import OptionError
from .graph.normalize import rewrites
from .passes.gradients import registry

Function = TypeVar("Function", bound=Callable[..., Any])


def lowers(
    *kinds: str,
    known: Iterable[str] = (),
    hints: Iterable[str] = (),
    differentiable: bool = False,
    platform: str | None = None,
    when: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers a JAX function as the lowering of ops, named "com.example.MyOp", or "Relu" in the default domain.

    The function takes the inputs by position (None if omitted) and the attributes as keywords. It returns one array,
    or a tuple with one for each output.

    Args:
        known: Inputs that the function needs as NumPy arrays, such as a shape. If one depends on data, the graph is
            cut there.
        hints: Inputs that arrive as NumPy arrays when they happen to be known.
        differentiable: Take the gradient from `jax.vjp` of the function. Only Suture can run such a gradient graph.
        platform: "cpu" or "gpu". Elsewhere the op keeps the rule that it has.
        when: Takes the inputs and attributes, and tells from their shapes and types whether to use the function.
            Where it does not, the op keeps the rule that it has.

    Example:
        @suture.lowers("com.example.Cube", differentiable=True)
        def cube(x, *, scale=1.0):
            return scale * x**3

    Register before compiling: a session keeps the executables that it has.
    """
    _check_names("lowers", kinds)

    def register(function: Function) -> Function:
        lowering.lowers(*kinds, known=known, hints=hints, platform=platform, when=when)(function)
        rewrites.keep(*kinds)
        if differentiable:
            registry.generic_gradient(*kinds)
        return function

    return register


def gradient(
    *kinds: str, operands: Collection[int] | None = None, broadcasts: bool = False
) -> Callable[[Function], Function]:
    """Registers a function that builds the gradient of ops out of ONNX nodes.

    The function takes a builder, the cotangent `dy` of the first output, that output `y`, the inputs by position and
    the attributes as keywords. It returns a function for each input, which builds that input's gradient when called.

    Args:
        operands: The positions of the inputs that have a gradient, if not all the float ones do.
        broadcasts: The gradients have the output's shape, and are to be summed down to each input's.

    Example:
        @suture.gradient("com.example.Cube")
        def cube_gradient(b, dy, y, x, *, scale=1.0):
            return [lambda: b.Mul(dy, b.Mul(b.Mul(x, x), 3 * scale))]
    """
    _check_names("gradient", kinds)

    def register(function: Function) -> Function:
        registry.gradient(*kinds, operands=operands, broadcasts=broadcasts)(function)
        rewrites.keep(*kinds)
        return function

    return register


def _check_names(decorator: str, kinds: tuple[object, ...]) -> None:
    if not kinds or not all(isinstance(kind, str) and kind for kind in kinds):
        raise OptionError(f'expected the names of ops, as in @suture.{decorator}("com.example.MyOp"); found {kinds}')
