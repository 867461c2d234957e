"""Loading prompts as tasks: what the environment and the reward functions read of a row tells rows apart."""

import ast
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tercet.training.step3_rlhf_finetuning.functions import RewardFunction
from tercet.training.step3_rlhf_finetuning.scorers import Scorers
from tercet.training.step3_rlhf_finetuning.tools.toolbox import NoTaskError, Toolbox
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.splits import Splits
from tercet.utils.data.tasks import Reads, TaskColumns
from tercet.utils.errors import UserError


def load_tasks(load: Callable[[Encoding], Splits], scorers: Scorers, encoding: Encoding) -> Splits:
    """Load the rows. Those with an empty prompt are kept if the environment gives the first of them a task."""
    toolbox = scorers.toolbox
    encoding = replace(encoding, task_columns=_task_columns(scorers))
    if toolbox is None or toolbox.reset is None:
        return load(encoding)
    splits = load(replace(encoding, keeps_empty_prompts=True))
    try:
        _reset_with_an_empty_prompt(toolbox, splits)
    except NoTaskError as no_task:
        try:
            return load(encoding)  # which drops those rows as unusable
        except UserError as error:
            raise no_task from error
    return splits


def _reset_with_an_empty_prompt(toolbox: Toolbox, splits: Splits) -> None:
    for rows in (splits.train, splits.held_out):
        if len(empty := np.flatnonzero(rows.values("empty_prompt"))):
            toolbox.desks(rows.records(empty[:1]))
            return


def _task_columns(scorers: Scorers) -> TaskColumns:
    """The second scorer has no say, so that adding one never changes the rows."""
    rewards = (scorers.by_name[name] for name in scorers.weights)
    by_rewards = _reads_of(reward.function for reward in rewards if isinstance(reward, RewardFunction))
    resets = [scorers.toolbox.reset] if scorers.toolbox and scorers.toolbox.reset else []
    reads_reference = not {"solution", "ground_truth"}.isdisjoint(by_rewards.named)
    return TaskColumns(_reads_of(resets), by_rewards, reads_reference)


def _reads_of(functions: Iterable[Callable[..., Any]]) -> Reads:
    named, any_other = set[str](), False
    for function in functions:
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is not parameter.VAR_KEYWORD:
                named.add(parameter.name)
                continue
            keys, is_handed_on = _uses_of_keywords(function, parameter.name)
            named, any_other = named | keys, any_other or is_handed_on
    return Reads(tuple(sorted(named)), any_other)


def _uses_of_keywords(function: Callable[..., Any], name: str) -> tuple[set[str], bool]:
    """Return the keys that a function looks up in its `**name`, and whether it uses that dict in any other way."""
    definition = _definition(function, name)
    if definition is None:  # Python has kept no source. By convention, a name such as `_` is not used.
        return set(), not name.startswith("_")
    nodes = list(ast.walk(definition))
    keys = [key for node in nodes if (key := _key_looked_up(node, name)) is not None]
    return set(keys), sum(_is_variable(node, name) for node in nodes) > len(keys)


def _definition(function: Callable[..., Any], keywords: str) -> ast.AST | None:
    """Find the syntax tree of the `def` or `lambda` that has the parameter `**keywords`."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    try:
        code = function.__code__
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (AttributeError, OSError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and node.args.kwarg:
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first_line == code.co_firstlineno and node.args.kwarg.arg == keywords:
                return node
    return None


def _key_looked_up(node: ast.AST, name: str) -> str | None:
    """Return the key if this node is `name["key"]`, `name.get("key")`, `name.pop("key")` or `"key" in name`."""
    match node:
        case (
            ast.Subscript(value=mapping, slice=ast.Constant(value=str(key)))
            | ast.Call(func=ast.Attribute(value=mapping, attr="get" | "pop"), args=[ast.Constant(value=str(key)), *_])
            | ast.Compare(left=ast.Constant(value=str(key)), ops=[ast.In() | ast.NotIn()], comparators=[mapping])
        ) if _is_variable(mapping, name):
            return key
    return None


def _is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
