"""What can be checked of the manual without running it."""

import re
import shlex
from itertools import takewhile

import pytest
import typer

from manual import MUTOSCOPE, PAGES, ROOT, blocks, prose
from mutoscope.cli.options import read_config

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in found if "://" not in link]


def anchors(page):
    """As GitHub makes them, but for the numbers that it gives to repeats."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


def arguments(line):
    """What a shell line gives to `mutoscope`, which is also the entry point of Compose's image."""
    found = re.search(r"(?:^| )mutoscope (.*)|^docker compose run .* store +(events .*)", line)
    words = shlex.split(found[1] or found[2]) if found else []
    return list(takewhile(lambda word: word not in ("|", "&", "&&", ">"), words))


def subcommand(group, name):
    return group.resolve_command(typer.Context(group), [name])[1]


def complaint(words):
    command = MUTOSCOPE
    while words and words[0] in getattr(command, "commands", {}):
        command, words = subcommand(command, words[0]), words[1:]
    if hasattr(command, "commands"):
        return f"no command {words[:1]}"
    try:
        command.make_context(command.name, words)
    except typer.Exit:  # --help
        return None
    except Exception as error:
        return f"{command.name}: {error.format_message()}"
    return None


def flags(command):
    own = {flag for each in command.params for flag in each.opts + each.secondary_opts}
    names = getattr(command, "commands", {})
    return own.union(*(flags(subcommand(command, name)) for name in names))


@each_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_every_page_that_the_source_names_exists():
    folders = ("shared", "services", "examples", "infra", "benchmarks", "chaos")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".toml", ".yml")]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_the_parser_takes_every_command(page):
    given = [arguments(line) for block in blocks(page) for line in block.commands]
    assert list(filter(None, map(complaint, filter(None, given)))) == []


@pytest.mark.parametrize(
    "line",
    [
        "mutoscope animat cat.jpg zoom -o a.mp4",
        "mutoscope animate cat.jpg zoom",
        "OTEL_SDK_DISABLED=1 mutoscope up --data data --region eu &",
        "docker compose exec gateway-eu mutoscope keys create ann --priority top",
        "docker compose run --rm store events load a.csv --tabel clicks",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    assert complaint(arguments(line))


@pytest.fixture(scope="module")
def known():
    """The flags of the command, the benchmarks and the trials, and the Makefile's targets."""
    scripts = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("chaos/*.py")]
    others = [flag for path in scripts for flag in re.findall(r'"(--[\w-]+)"', path.read_text())]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    return {"--help", *flags(MUTOSCOPE), *others, *targets}


@each_page
def test_every_flag_and_make_target_exists(page, known):
    named = re.findall(r"`(--[\w-]+)", prose(page))
    named += re.findall(r"(?:`|```sh\n)make ([\w-]+)", page.read_text())
    assert set(named) - known == set()


def test_the_configuration_that_is_shown_has_the_defaults(tmp_path):
    (shown,) = [block for block in blocks(ROOT / "docs/traffic.md") if block.language == "toml"]
    (tmp_path / "shown.toml").write_text(shown.text)
    assert read_config(tmp_path / "shown.toml") == read_config(None)
