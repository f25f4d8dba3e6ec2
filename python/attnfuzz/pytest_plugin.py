"""Options that set the seed and budget of every `attnfuzz.check` in a run of pytest."""

import secrets

import pytest

from attnfuzz import _check

_OPTIONS = {
    "seed": ("N", 'Chooses the cases; "random" draws a seed, and shows it'),
    "cases": ("N", "Cases for each check"),
    "time": ("TIME", "Time for each check, such as 30s"),
    "device": ("auto|cpu|cuda", "Where subjects run"),
    "out": ("DIR", "Where failing cases and their scripts are saved"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attnfuzz", "attnfuzz (each overrides the argument of attnfuzz.check)")
    for name, (value, text) in _OPTIONS.items():
        group.addoption(f"--attnfuzz-{name}", metavar=value, help=text)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.attnfuzz_seed == "random":
        # pytest-xdist copies the options to its workers, so they all get this seed.
        config.option.attnfuzz_seed = str(secrets.randbelow(2**31))
    before = dict(_check.overrides)
    for name in _OPTIONS:
        if (value := config.getoption(f"attnfuzz_{name}")) is not None:
            _check.overrides[name] = value

    def restore() -> None:
        _check.overrides.clear()
        _check.overrides.update(before)

    config.add_cleanup(restore)


def pytest_report_header() -> list[str]:
    settings = ", ".join(f"{name} {value}" for name, value in _check.overrides.items())
    return [f"attnfuzz: {settings}"] if settings else []
