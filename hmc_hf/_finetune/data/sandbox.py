"""Runs a chat template in transformers' environment, with work and text in step with the size of the row."""

import datetime
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import jinja2
from jinja2 import nodes

from hmc_patches.compat.trainer import chat_template_environment

Span = tuple[int, int]

#: What any row is allowed, and what each of its characters adds. A step is a loop's iteration or a call.
STEPS, STEPS_PER_CHARACTER = 2_000_000, 1
TEXT, TEXT_PER_CHARACTER = 1_000_000, 32
#: Filters and methods that make as much as a number tells them to.
PADDERS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson")


class Overrun(Exception):
    """The template went past what the row allows."""


def extent(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value) + sum(map(operator.length_hint, value))
    return len(value) if isinstance(value, str) else value.bit_length() if isinstance(value, int) else 0


def foreseen(name: str, subject: Any, arguments: list[Any]) -> int:
    """About how much a filter or a method of strings would add to its subject."""
    if name in PADDERS:
        width = max((one if isinstance(one, int) else extent(one) for one in arguments), default=0)
        return width * (1 + str(subject).count("\n") if name == "indent" else 1)
    if name == "format":
        return sum(int(width[:20]) for width in re.findall(r"[%:][^\w%:]{0,3}(\d+)", str(subject)))
    if name == "replace" and len(arguments) > 1:
        return str(subject).count(str(arguments[0])) * extent(arguments[1])
    if name == "join" and arguments:
        return operator.length_hint(subject) * operator.length_hint(arguments[0])
    return 0


def through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def instrument(tree: nodes.Template) -> bool:
    """Sends loops, assignments and output through the filters of `Program`. Tells if there are marks."""
    for loop in list(tree.find_all(nodes.For)):
        loop.body.insert(0, nodes.ExprStmt(through("_step", nodes.Const(None)), lineno=loop.lineno))
        loop.test = loop.test and through("_step", loop.test)  # type: ignore[arg-type]
    for assignment in list(tree.find_all(nodes.Assign)):
        if not isinstance(assignment.node, nodes.Name | nodes.Getattr | nodes.Getitem | nodes.Const):
            assignment.node = through("_made", assignment.node)  # type: ignore[arg-type]
    for output in list(tree.find_all(nodes.Output)):
        output.nodes = [through("_written", one) for one in output.nodes]
    calls = [block.call for block in tree.find_all(nodes.CallBlock)]
    marks = [call for call in calls if isinstance(call.node, nodes.ExtensionAttribute)]
    for call in marks:  # transformers' own tracker joins all the output so far at each mark
        call.node = nodes.Name("_generation", "load")
    return bool(marks)


class Program:
    def __init__(self, source: str, today: datetime.date) -> None:
        self.allow(0)
        self.position = 0
        self.marked: list[tuple[int, str]] = []
        environment = chat_template_environment().overlay(optimized=False)
        filters = {"_step": self.step, "_made": self.made, "_written": self.written}
        environment.filters = environment.filters | filters
        for name in {*PADDERS, "format", "replace", "join"} & environment.filters.keys():
            environment.filters[name] = self.foreseeing(name, environment.filters[name])
        environment.intercepted_binops = frozenset(("*", "**", "%"))
        environment.binop_table = {
            "*": self.multiply,
            "**": self.power,
            "%": self.foreseeing("format", operator.mod),
        }
        environment.call = functools.partial(self.call, environment.call)
        environment.globals = {name: one for name, one in environment.globals.items() if name != "lipsum"}
        tree = environment.parse(source)
        self.has_marks = instrument(tree)
        tree.set_environment(environment)
        functions = {"strftime_now": today.strftime, "_generation": self.generation}
        self.compiled = environment.from_string(tree, functions)

    def allow(self, size: int) -> None:
        self.steps, self.room = STEPS + STEPS_PER_CHARACTER * size, TEXT + TEXT_PER_CHARACTER * size
        self.taken = self.length = 0

    def fit(self, size: int) -> None:
        if size > self.room:
            raise Overrun(f"makes over {self.room:,} characters")

    @jinja2.pass_context  # or Jinja would apply it to constants once, as it compiles
    def step(self, _: object, value: Any) -> Any:
        self.taken += 1
        if self.taken > self.steps:
            raise Overrun(f"takes over {self.steps:,} steps")
        return value

    @jinja2.pass_context
    def made(self, _: object, value: Any) -> Any:
        self.fit(size := extent(value))
        self.taken += size // 1024
        return value

    @jinja2.pass_context
    def written(self, _: object, value: Any) -> str:
        text = str(value)
        self.length += len(text)
        self.fit(self.length)
        return text

    def multiply(self, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(times, int) and not isinstance(repeated, int):
                self.fit(extent(repeated) * times)
        return self.made(None, left * right)

    def power(self, base: Any, exponent: Any) -> Any:
        self.fit(extent(base) * exponent)
        return base**exponent

    def foreseeing(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self.fit(foreseen(name, args[first], [*args[first + 1 :], *kwargs.values()]))
            return function(*args, **kwargs)

        return checked

    def call(
        self, call: Callable[..., Any], context: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.step(context, None)
        # The sandbox wraps `format`.
        if isinstance(subject := getattr(getattr(function, "__wrapped__", function), "__self__", None), str):
            self.fit(foreseen(function.__name__, subject, list(args)))
        for one in args:  # a macro may hand itself ever more
            self.fit(len(one) if isinstance(one, str | list) else 0)
        return call(context, function, *args, **kwargs)

    def generation(self, caller: Callable[[], str]) -> str:
        self.marked.append((self.position, text := caller()))
        return text

    def run(self, variables: dict[str, Any], size: int) -> tuple[str, list[Span]]:
        """The text, and the places of the `{% generation %}` marks.

        There are none if one is inside a macro or a `set` block, which hides its place.
        """
        self.allow(size)
        self.position, self.marked, blocks = 0, [], []
        for block in self.compiled.generate(variables):
            self.position += len(block)
            self.fit(self.position)
            blocks.append(block)
        text = "".join(blocks)
        if not all(text.startswith(inside, start) for start, inside in self.marked):
            return text, []
        return text, [(start, start + len(inside)) for start, inside in self.marked]
