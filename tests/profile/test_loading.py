"""Profiles as people type them."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import Profile
from hcm_monitor.profile.loading import load_profile, parse_profile

ROOT = Path(__file__).parents[2]
LEAST = "columns: {wafer: id, context: [product]}\ninputs: [a]\nmeasurements:\n  thk: &m\n    columns: [t]\n"


def test_yaml_does_not_guess_types():
    text = LEAST.replace("[a]", "[NO, 0123, 1.10, 'null']") + "    tolerance: 1e-3\n    spec: null\nname:\n"
    stated = parse_profile(text)
    assert stated.inputs == ("NO", "0123", "1.10", "null")
    assert (stated.measurements["thk"].tolerance, stated.measurements["thk"].spec) == (0.001, None)


def test_merge_keys_work():
    bow = parse_profile(LEAST + "    unit: µm\n  bow: {<<: *m, columns: [b]}\n").measurements["bow"]
    assert (bow.columns, bow.unit) == (("b",), "µm")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_load(tmp_path, encoding):
    (tmp_path / "p.yaml").write_bytes(LEAST.replace("\n", "\r\n").encode(encoding))
    assert load_profile(tmp_path / "p.yaml") == parse_profile(LEAST)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("inputs: [b]", "line 6: The key 'inputs' is repeated"),
        ("    tolerence: 1", r"unknown key measurements.thk.tolerence \(did you mean tolerance"),
        ("    tolerance: -1", "measurements.thk.tolerance must be greater than 0, not '-1'. docs"),
        ("    spec: {lower: 2, upper: 1}", r"measurements.thk.spec: lower \(2\) must be below"),
        ("    spec: {by: tool, values: {A: {upper: 1}}}", "add it to columns.context"),
        ("  ttv: {range_of: bow}", "no numeric measurement is 'bow'"),
        ("  bow: {columns: [A]}", "two roles"),
        ("  bow: {unit: µm}", "either columns, a map, or one of mean_of"),
        ("traces: {signals: [a]}", "need a clock"),
        ("files: {time_zone: Seoul}", "unknown time_zone"),
        ("missing: {*: [1]}", "in quotes"),
        ("name: " + "[" * 50, "nested more than 20"),
        ("name: &a [*a]", "expands to over"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "expands to",
        ),
        ("#" * 2_000_000, "bytes at most"),
    ],
    ids=range(15),
)
def test_a_fault_gets_one_short_message(tmp_path, more, message):
    (tmp_path / "p.yaml").write_text(LEAST + more, encoding="utf-8")
    with pytest.raises(HcmError, match=rf"p\.yaml.*{message}") as raised:
        load_profile(tmp_path / "p.yaml")
    assert len(raised.value.cause) < 160


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(LEAST)), st.integers(0, 9), st.text("[]{}:,&*!|>'\"\n -~?a1<\t\0", max_size=5))
def test_any_typo_gives_a_profile_or_a_message(at, cut, new):
    with suppress(HcmError):
        parse_profile(LEAST[:at] + new + LEAST[at + cut :])


@pytest.mark.parametrize("path", sorted((ROOT / "profiles").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_profiles_load_and_survive_json(path):
    stated = load_profile(path)
    assert Profile.model_validate_json(stated.model_dump_json()) == stated


def test_every_key_is_documented():
    page = (ROOT / "docs" / "profile.md").read_text(encoding="utf-8")
    as_code = " ".join(re.findall(r"```.*?```|`[^`]+`", page, flags=re.DOTALL))
    schema = Profile.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", ())}
    assert {"inputs", "flatness_of", "radius", "reject", "by"} <= keys
    assert keys <= set(re.findall(r"\w+", as_code))


@pytest.mark.parametrize(
    ("pasted", "line", "character"),
    [
        ("name:\u00a0etch\n" + LEAST.strip(), 1, "6 is U.00A0 .no-break space"),
        ("# a\u00a0b\ntraining:\n\u3000\u3000seed: 1\n" + LEAST.strip(), 3, "1 is U.3000"),
        ("name: a\u00a0b\ncalibration\u200b: {per: lot}\n" + LEAST.strip(), 2, "12 is U.200B"),
    ],
)
def test_a_false_space_is_named_with_its_line(tmp_path, pasted, line, character):
    (tmp_path / "p.yaml").write_text(pasted, encoding="utf-8")
    with pytest.raises(HcmError, match=f"line {line}: Character {character}"):
        load_profile(tmp_path / "p.yaml")
