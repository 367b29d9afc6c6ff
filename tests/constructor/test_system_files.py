"""Parsing and writing the `.ifs` and YAML files of systems."""

import numpy as np
import pytest

from ifsgen.constructor import CATALOGUE, AffineSystem, resolve
from ifsgen.errors import IfsgenError

# Both describe the same two maps.
IFS_TEXT = "pair { ; two maps\n  .5 .1 -.2 .25 1 2 1\n  .3 0 0 .3 -.000000 4e-1 3\n}\n"
YAML_TEXT = """\
maps:
  - {linear: [[0.5, 0.1], [-0.2, 1/4]], offset: [1, 2], probability: 1}
  - {linear: 0.3, offset: [0, 4e-1], probability: 3}
"""


def write_and_resolve(path, content, entry_suffix=""):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(f"{path}{entry_suffix}")


def assert_same_maps(actual, expected):
    np.testing.assert_array_equal(actual.linear, expected.linear, strict=True)
    np.testing.assert_array_equal(actual.offset, expected.offset, strict=True)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities, strict=True)


@pytest.mark.parametrize(
    ("file_name", "content", "entry_suffix"),
    [
        ("a.ifs", IFS_TEXT, ""),
        ("A.IFS", "\ufeff" + IFS_TEXT.upper().replace("\n", "\r\n\r\n") + "\x1a", ":Pair"),
        ("a.ifs", IFS_TEXT.encode().replace(b"two", b"d\xe9ux"), ""),
        ("a.ifs", "pair\n{.5,.1,-.2,.25,\n1,\t2, 1\n,,,\n.3 0 0 .3 0 .4 3}", ":pair"),
        ("a.ifs", ".5 .1 -.2 .25 1 2 1\n.3 0 0 .3 0 .4 3", ""),
        ("a.ifs", "broken (3D) { 1 x }\n" + IFS_TEXT, ":pair"),
        ("a.yaml", YAML_TEXT, ""),
        ("a.YML", "\ufeff" + YAML_TEXT.title().replace("\n", "\r\n"), ""),
    ],
)
def test_syntax_variants_parse_to_the_same_system(tmp_path, file_name, content, entry_suffix):
    system = write_and_resolve(tmp_path / file_name, content, entry_suffix)
    assert system.linear.tolist() == [[[0.5, 0.1], [-0.2, 0.25]], [[0.3, 0], [0, 0.3]]]
    assert system.offset.tolist() == [[1, 2], [0, 0.4]]
    assert system.probabilities.tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("content", "offset", "probabilities"),
    [
        ("pair {\n.5 0 0 .5 0 0\n.25 0 0 -.25 1 -2\n}", [1, -2], [0.8, 0.2]),
        (".5 0 0 .5 1 -2\n" * 7, [1, -2], [1 / 7] * 7),
        ("pair (3D) {\n.5 0 0 0 .5 0 0 0 .5 0 0 0\n.25 0 0 0 .25 0 0 0 .25 1 2 3\n}", [1, 2, 3], [8 / 9, 1 / 9]),
    ],
    ids=["2d", "bare", "3d"],
)
def test_maps_without_probabilities_are_weighted_by_volume(tmp_path, content, offset, probabilities):
    system = write_and_resolve(tmp_path / "a.ifs", content)
    assert system.offset[-1].tolist() == offset
    assert system.probabilities == pytest.approx(probabilities)


def test_3d_row_is_a_row_major_matrix_followed_by_the_offset(tmp_path):
    system = write_and_resolve(tmp_path / "a.ifs", "box(3d){\n1 2 3 4 5 6 7 8 9 10 11 12 1\n}")
    assert system.linear[0, 0].tolist() == [1, 2, 3]
    assert system.offset.tolist() == [[10, 11, 12]]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.ifs", IFS_TEXT.replace(" 1 2 1", " 1 2"), "line 2 has 6 numbers, so it lacks a probability"),
        ("a.ifs", ".5 0 0 .5 0 1 " * 7, "6 maps with probabilities or 7 maps without"),
        ("a.ifs", ".5\n" * 42, "6 maps with probabilities or 7 maps without"),
        ("a.ifs", ".5 0 0 .5 0 1 " * 2, r"has 12 numbers.*needs the header NAME \(3D\)"),
        ("a.ifs", IFS_TEXT.replace(" 3\n", " 3 3\n"), "line 3 has 8 numbers"),
        ("a.ifs", IFS_TEXT.replace(" 3\n", " -3\n"), "line 3 has the negative probability"),
        ("a.ifs", IFS_TEXT.replace("4e-1", "nan"), "line 3 has 'nan'"),
        ("a.ifs", "0,5 0,0 0,0 0,5 0,0 0,0 1,0", "line 1 has '0,5'"),
        ("a.ifs", IFS_TEXT.replace("}", ""), "line 1 is never closed"),
        ("a.ifs", IFS_TEXT + ".5 0 0 .5 0 0 1", "line 5 has numbers outside"),
        ("a.ifs", IFS_TEXT + IFS_TEXT.replace("pair", "other"), "2 systems.*pair, other"),
        ("a.ifs", "; nothing", "no maps"),
        ("a.ifs", IFS_TEXT.encode("utf-16"), "UTF-8"),
        ("a.ifs", b" " * 10_000_001, "larger than 10 MB"),
        ("a.yaml", YAML_TEXT.replace("1/4", "1/0"), "line 2 has '1/0'"),
        ("a.yaml", YAML_TEXT.replace("[0, 4e-1]", "[0]"), "line 3 has 1 coordinates"),
        ("a.yaml", YAML_TEXT.replace("probability: 3", "weight: 3"), "line 3 has an unknown or repeated key 'weight'"),
        ("a.yaml", YAML_TEXT.replace(", probability: 3", ""), "line 3 differs"),
        ("a.yaml", YAML_TEXT.replace("  - {linear: 0.3", "\t- {linear: 0.3"), "line 3 is not valid YAML"),
        ("a.yaml", "maps: !!python/name:os.getcwd ''", "line 1 has no valid list of maps"),
        ("a.ifs", ".5 0 0 .5 0 0 0", "every probability is 0"),
        ("a.yaml", "", "empty"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_parse_error_is_one_line_that_names_the_file_and_the_cause(tmp_path, file_name, content, message):
    with pytest.raises(IfsgenError, match=message) as error:
        write_and_resolve(tmp_path / file_name, content)
    assert file_name in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("suffix", "dimension"), [(".ifs", 2), (".IFS", 3), (".yaml", 1), (".yml", 5)])
def test_save_preserves_full_precision(tmp_path, suffix, dimension):
    rng = np.random.default_rng(dimension)
    linear = rng.normal(size=(3, dimension, dimension))
    offset = 1e-7 * rng.normal(size=(3, dimension))
    system = AffineSystem(linear, offset, rng.random(3), name="my {run}; 2")
    system.save(tmp_path / f"a{suffix}")
    assert_same_maps(resolve(tmp_path / f"a{suffix}"), system)


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("name", ["a" * 300, "a" + "é" * 300], ids=["ascii", "accents"])
def test_ifs_lines_fit_the_200_bytes_that_fractint_reads(tmp_path, dimension, name):
    longest_number = -1.2345678901234567e-100
    linear = np.full((2, dimension, dimension), longest_number)
    system = AffineSystem(linear, np.full((2, dimension), longest_number), [1, 2], name)
    system.save(tmp_path / "a.ifs")

    assert max(map(len, (tmp_path / "a.ifs").read_bytes().splitlines(keepends=True))) < 200
    loaded = resolve(tmp_path / "a.ifs")
    assert_same_maps(loaded, system)
    assert name.startswith(loaded.name)


def test_yaml_round_trip_preserves_the_nice_set(tmp_path):
    system = write_and_resolve(tmp_path / "a.yaml", "maps: [{linear: 1/3, offset: 0}]\nnice_set: [[-1, 1]]")
    system.save(tmp_path / "b.yaml")
    assert resolve(tmp_path / "b.yaml").nice_set[0].tolist() == [[-1], [1]]


def test_catalog_names_are_case_insensitive():
    assert [resolve(name.upper()).name for name in CATALOGUE] == list(CATALOGUE)


def test_resolve_rejects_unknown_names_paths_and_entries(tmp_path):
    with pytest.raises(IfsgenError, match="one of cantor"):
        resolve("kock")
    with pytest.raises(IfsgenError, match="cannot read"):
        resolve(tmp_path / "missing.ifs")
    with pytest.raises(IfsgenError, match=r"no entry 'other'.*pair"):
        write_and_resolve(tmp_path / "a.ifs", IFS_TEXT, ":other")


@pytest.mark.parametrize(
    ("name", "relative_path", "message"),
    [
        ("cantor", "a.ifs", "save as .yaml"),
        ("koch", "a.txt", "end the name"),
        ("koch", "missing/a.ifs", "cannot write"),
    ],
)
def test_save_rejects_unsuitable_paths(tmp_path, name, relative_path, message):
    with pytest.raises(IfsgenError, match=message):
        resolve(name).save(tmp_path / relative_path)
