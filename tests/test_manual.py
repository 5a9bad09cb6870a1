"""The manual's examples.

Every command and call is checked against the interface. Those whose files the page provides, by `case copy`
or by a block whose first line is ``# NAME``, are run: a fit as far as its sampling, or with
ASTROINFER_EXAMPLES=1 (`make examples`) everything in full.
"""

import ast
import builtins
import inspect
import os
import re
import shlex
import tomllib
from functools import reduce
from pathlib import Path

import click
import numpy as np
import pytest

import astroinfer
from astroinfer.api import fitting
from astroinfer.cli import cli
from astroinfer.model.parameters import applicable
from astroinfer.model.priors import parse_prior

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_FULL_EXAMPLES = bool(os.environ.get("ASTROINFER_EXAMPLES"))
FILE_PATTERN = re.compile(r"\S+\.(csv|ecsv|txt|rv|rdb|fits|parquet|nc|toml|py|gz)")
OUTPUT_FLAGS = ("-o", "--objects", "--draws", "--map")


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"))


def extract_commands(language, text):
    lines = text.replace("\\\n", " ").splitlines() if language in ("", "sh") else []
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("astroinfer ")]


def check_command(arguments):
    """Parse a command as click would, but without callbacks, since one of them connects to a cluster."""
    command = cli
    while isinstance(command, click.Group):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    parsed, extra, _ = command.make_parser(click.Context(command)).parse_args(list(arguments))
    assert not extra
    for prior in parsed["priors"] if isinstance(parsed.get("priors"), list) else ():
        parse_prior(prior.partition("=")[2])


def check_calls(text):
    for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
        if re.fullmatch(r"astroinfer(\.\w+)+", name := ast.unparse(call.func)):
            function = reduce(getattr, name.split(".")[1:], astroinfer)
            inspect.signature(function).bind(
                *call.args, **{keyword.arg: 0 for keyword in call.keywords if keyword.arg}
            )


def input_files_exist(arguments):
    inputs = [
        argument
        for previous, argument in zip(["", *arguments], arguments, strict=False)
        if previous not in OUTPUT_FLAGS
    ]
    return all(Path(argument).exists() for argument in inputs if FILE_PATTERN.fullmatch(argument))


def is_self_contained(text):
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined_names = {node.id for node in names if isinstance(node.ctx, ast.Store)} | set(dir(builtins))
    defined_names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    files = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return {node.id for node in names} <= defined_names and input_files_exist(files)


def save_named_block(text):
    if name_match := re.match(r"# (\S+\.(?:py|toml|csv))\n", text):
        Path(name_match[1]).write_text(text, encoding="utf-8")
    return name_match


class SetupComplete(Exception):
    """A fit has read its data and settings."""


def stop_before_sampling(registry, problem, **sampling_settings):
    assert applicable(problem.priors, registry.get_priors(problem)) == problem.priors
    assert all(parse_prior(prior) is not None for prior in problem.priors.values())
    raise SetupComplete


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples(page, command, monkeypatch):
    if not RUN_FULL_EXAMPLES:
        monkeypatch.setattr(fitting, "run_inference", stop_before_sampling)
    for language, text in read_code_blocks(page):
        is_file = save_named_block(text)
        if language == "toml":
            tomllib.loads(text)
        if language in ("python", "py"):
            check_calls(text)
            if RUN_FULL_EXAMPLES and not is_file and is_self_contained(text):
                exec(text, {})
        for arguments in extract_commands(language, text):
            check_command(arguments)
            if page.name == "plugins.md":  # its own test installs the plugin that these need
                continue
            if arguments[0] == "plugins" or "--scheduler" in arguments or not input_files_exist(arguments):
                continue
            if RUN_FULL_EXAMPLES or arguments[:2] == ["case", "copy"]:
                result = command(*arguments, *["--force"] * (arguments[:2] == ["case", "copy"]))
                assert result.status == 0, (arguments, result.err)
            elif arguments[0] == "fit":
                with pytest.raises(SetupComplete):
                    pytest.fail(command(*arguments).err)


def test_stale_example_is_rejected():
    with pytest.raises(click.NoSuchOption):
        check_command(["summary", "a.nc", "--tex"])
    with pytest.raises(TypeError):
        check_calls("astroinfer.check(run, calibration=200)")


def test_the_numpy_model_of_the_emcee_page_matches_least_squares(command):
    for _, text in read_code_blocks(ROOT / "docs/equivalents.md"):
        save_named_block(text)
    path = astroinfer.case.copy("polynomial", ".")[0]
    run = astroinfer.fit("line.py", path, priors={"scatter": 3}, seed=1, progress=False)
    x, y, error = (run.data.columns[name] for name in ("x", "y", "y_error"))
    for scatter, expected_match in ((3, True), (0, False)):
        (slope, _), covariance = np.polyfit(x, y, 1, w=1 / np.hypot(error, scatter), cov="unscaled")
        slope_sd, draws = np.sqrt(covariance[0, 0]), run.draws["slope"]
        assert (
            abs(draws.mean() - slope) < 0.15 * slope_sd and abs(draws.std() / slope_sd - 1) < 0.1
        ) == expected_match


def test_index_lists_every_page():
    listed = re.findall(r"(?m)^([a-z-]+)$", (ROOT / "docs/index.md").read_text(encoding="utf-8"))
    assert {page.stem for page in ROOT.glob("docs/*.md")} - {"index"} <= set(listed)
