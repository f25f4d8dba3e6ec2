"""Reports say when a fault happens and what it does, also if it is none of the known mistakes."""

from pathlib import Path

import narrow_faults
import pytest

import attnfuzz


def finding_of(subject, **options):
    with pytest.raises(attnfuzz.Failed) as failure:
        attnfuzz.check(subject, device="cpu", jobs=1, **{"cases": 90, **options})
    report = failure.value.report
    return report.result["subjects"][0]["findings"][0], " ".join(report.text.split())


def boundary(finding, dimension):
    (found,) = (one for one in finding["boundaries"] if one["dimension"] == dimension)
    return found


def causes(finding):
    return [one["name"] for cause in finding["explanation"]["causes"] for one in cause["departures"]]


def test_a_crash_has_a_boundary():
    finding, text = finding_of(narrow_faults.crashes_on_long_groups_of_4)
    assert finding["fault"] == "crash"
    assert "fails from 101 keys; passes with 100" in text
    assert boundary(finding, "group")["fails"] == ["4"]
    assert {"3", "5", "8"} <= set(boundary(finding, "group")["passes"])
    assert boundary(finding, "batch")["passes"] == []


def test_a_periodic_fault_is_not_taken_for_a_threshold():
    _, text = finding_of(narrow_faults.loses_a_key_at_one_offset_in_a_tile)
    assert "fails with 17 keys, and again after every 48 more" in text
    assert "less precise" not in text


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_luck_is_not_taken_for_a_boundary(seed):
    finding, _ = finding_of(narrow_faults.is_wrong_with_one_seed_in_eight_from_41_keys, seed=seed, cases=150)
    for found in finding["boundaries"]:
        assert all(found["dimension"] == "kv_len" and int(value) <= 40 for value in found["passes"]), found


def test_the_slot_that_was_read_is_named():
    finding, text = finding_of(narrow_faults.wraps_slots)
    assert causes(finding)[0] == "slot_modulo"
    assert "slot s of a page is read as slot s mod 16" in text
    assert boundary(finding, "page_size")["passes"] == ["8", "16"]


def test_the_request_that_was_read_is_named():
    finding, text = finding_of(narrow_faults.reads_the_first_request)
    assert "every request reads the keys of request 0" in text
    assert boundary(finding, "batch")["passes"] == ["1"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("divides_by_zero", "the rows that are not finite are exactly those that see no key"),
        ("forgets_the_maximum", "the largest score is at least"),
        ("stores_one_half_twice", "columns 32 to 63 hold the exact values of columns 0 to 31"),
    ],
)
def test_wrong_rows_are_described(name, words):
    assert words in finding_of(getattr(narrow_faults, name))[1]


def test_a_cause_that_larger_cases_contradict_comes_with_such_a_case():
    finding, text = finding_of(narrow_faults.leaks_in_the_first_row)
    assert "the smallest case that contradicts it has" in text
    assert Path(finding["refuting_file"]).exists()
