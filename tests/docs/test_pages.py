"""What the pages name exists: links, anchors, paths, tests, commands and flags."""

import ast
import re
import shlex
import subprocess
from functools import cache
from itertools import takewhile

import pytest

from busload import cli
from tests.deploy.compose import compose
from tests.docs.pages import MANUAL, PAGES, inline, name_of, shows, steps, tokens
from tests.support.processes import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)
every_manual_page = pytest.mark.parametrize("page", MANUAL, ids=name_of)

REPOSITORY_PATH = re.compile(
    r"(?<![\w./-])(?:batching|benchmarks|deploy|docs|examples|producers|scripts|src|tests|workers)/[\w./-]*"
)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
DOCKER_FLAGS = {"--build-arg", "--profile", "--target"}


def spans(page):
    return [token.content for token in inline(page) if token.type == "code_inline"]


def targets(page):
    addresses = (token.attrs.get("href") or token.attrs.get("src") for token in inline(page))
    return [address for address in addresses if address and "://" not in address]


def anchors(page):
    parsed = tokens(page)
    titles = (parsed[place + 1].content for place, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def arguments_of(program, page):
    """The arguments of each call of `program` in the page's shell blocks."""
    for step in steps(page):
        if step.language == "sh":
            for line in step.code.replace("\\\n", " ").splitlines():
                for call in re.findall(rf"(?:^|\| )(?:\w+=\S+ )*{program} ([^|>]*)", line):
                    yield shlex.split(call, comments=True)


def find_command(words):
    """The busload command that the words begin with, and the words that are left."""
    command = cli._build(words[0])
    while words and not words[0].startswith("-") and hasattr(command, "commands"):
        assert words[0] in command.commands, f"busload has no command {words[0]}"
        command = command.commands[words[0]]
        words = words[1:]
    return command, words


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union({"--help"}, *map(flags_of, getattr(command, "commands", {}).values()))


@cache
def known_flags():
    busload = (flags_of(cli._build(name)) for name in cli._build("").commands)
    return DOCKER_FLAGS.union(FLAG.findall((ROOT / "benchmarks/__main__.py").read_text()), *busload)


@cache
def known_tests():
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    return {name for source in sources for name in re.findall(r"def (test_\w+)", source)}


@every_page
def test_links_lead_to_files_and_headings_that_exist(page):
    for target in targets(page):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_every_page_and_image_is_linked_to():
    linked = {
        (page.parent / target.partition("#")[0]).resolve() for page in PAGES for target in targets(page)
    }
    assert {path.resolve() for path in ROOT.glob("docs/**/*.*")} - linked == set()


@every_manual_page
def test_cited_paths_and_tests_exist(page):
    for text in [*spans(page), *(step.code for step in steps(page))]:
        assert [path for path in REPOSITORY_PATH.findall(text) if not (ROOT / path).exists()] == []
        assert not re.fullmatch(r"test_\w+", text) or text in known_tests()


@every_manual_page
def test_every_block_is_valid_and_those_that_run_stay_on_loopback(page):
    for step in steps(page):
        if step.language == "python":
            ast.parse(step.code, step.where)
        elif step.language == "sh":
            subprocess.run(["bash", "-n", "-c", step.code], check=True)
        if step.action != "check":
            assert re.findall(r"://(?!127\.0\.0\.1:\d)\S+|localhost", step.code) == [], step.where


@every_manual_page
def test_every_busload_command_line_parses(page):
    for words in arguments_of("busload", page):
        command, arguments = find_command(words)
        command.make_context(command.name, arguments)


@every_manual_page
def test_commands_and_flags_in_the_text_exist(page):
    for span in spans(page):
        if re.match(r"busload [a-z]", span):
            command, _ = find_command(span.split()[1:])
            assert set(FLAG.findall(span)) <= flags_of(command), span
        elif span.startswith("--"):
            assert set(FLAG.findall(span)) <= known_flags(), span


def test_compose_has_the_flags_that_the_pages_give_it():
    calls = [words for page in MANUAL for words in arguments_of("docker compose", page)]
    assert calls
    offered = set(FLAG.findall(compose("--help") + compose("up", "--help")))
    for words in calls:
        own = list(takewhile(lambda word: word != "busload", words))
        assert {word for word in own if word.startswith("--")} <= offered
        if inner := words[len(own) + 1 :]:  # what `exec` runs
            command, arguments = find_command(inner)
            command.make_context(command.name, arguments)


def test_compose_accepts_the_override_file(tmp_path):
    [step] = [step for step in steps(ROOT / "docs/deployment.md") if step.language == "yaml"]
    (tmp_path / "override.yml").write_text(step.code)
    assert "BUSLOAD_MODELS: /config/models.toml" in compose(
        "-f", tmp_path / "override.yml", "config", "worker"
    )


def test_shown_output_may_differ_only_in_spacing_and_where_it_has_an_ellipsis():
    assert shows("a … d\ne", "a b c d e\n")
    assert not shows("a … d", "a b c d e")
    assert not shows("(2, 384)", "(2, 385)")
    assert not shows("", "a")
