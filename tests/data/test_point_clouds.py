"""Point clouds are read exactly from .ply, .obj and .xyz files."""

import builtins
import struct

import numpy as np
import pytest
import trimesh

from ifsgen.config import Config, DataConfig
from ifsgen.data import load
from ifsgen.errors import IfsgenError
from ifsgen.modalities import find_dataset_modality

# Map coordinates, which float32 would round. One vertex occurs twice.
POINTS = (np.random.default_rng(0).random((60, 3)) * 10 + [512_000, 5_403_000, 200]).round(4)
POINTS[7] = POINTS[3]
TEXT_ROWS = [" ".join(map(repr, point)) for point in POINTS.tolist()]
MIXED_FACES = [(0, 1, 2), (2, 3, 4, 5), (0, 2, 5)]
PLY_FORMATS = ["ascii", "binary_little_endian", "binary_big_endian"]


def load_file(path, **settings):
    return load(DataConfig(name="points", path=str(path), **settings), 0)


def load_content(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_file(path, **settings)


def encode_ply(ply_format, header_lines, records):
    """Return a PLY file. Each record is a `struct` format without a byte order, followed by its values."""
    header = "\n".join(["ply", f"format {ply_format} 1.0", *header_lines, "end_header\n"]).encode()
    if ply_format == "ascii":
        return header + "".join(" ".join(map(str, values)) + "\n" for _, *values in records).encode()
    byte_order = ">" if "big" in ply_format else "<"
    return header + b"".join(struct.pack(byte_order + record_format, *values) for record_format, *values in records)


def build_face_records(faces):
    return [(f"B{len(face)}i", len(face), *face) for face in faces]


def build_ply(ply_format, faces=MIXED_FACES, declared_count=60):
    """Return a mesh of `POINTS` with other vertex properties. As text, it declares `float` for its many digits."""
    coordinate_type = "float" if ply_format == "ascii" else "double"
    header_lines = [
        "comment TextureFile skin.png",
        "obj_info scan",
        f"element vertex {declared_count}",
        "property uchar red",
        *(f"property {coordinate_type} {axis}" for axis in "xyz"),
        "property float nx",
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
    ]
    vertex_records = [("B3df", 255, *point, 0.5) for point in POINTS.tolist()]
    return encode_ply(ply_format, header_lines, vertex_records + build_face_records(faces))


def build_ply_with_vertex_lists(ply_format):
    """Return `POINTS` with lists of varying length before and between the coordinates."""
    header_lines = [
        "element vertex 60",
        "property list uchar int views",
        "property double x",
        "property list ushort float weights",
        "property double y",
        "property double z",
    ]
    records = []
    for index, (x, y, z) in enumerate(POINTS.tolist()):
        views = range(index % 4)
        weights = [0.5] * (index % 3)
        records.append((f"B{len(views)}idH{len(weights)}f2d", len(views), *views, x, len(weights), *weights, y, z))
    return encode_ply(ply_format, header_lines, records)


def build_obj(with_faces=True):
    """Return `POINTS` as two objects, with vertex colors, texture coordinates and comments."""
    first_faces = ["f 1/1/1 2/2/1 3/1/1", "f 1/2/1 3/2/1 4/1/1 5/1/1"] if with_faces else []
    second_faces = ["f -1 -2 -3"] if with_faces else []
    lines = [
        "# Würfel",
        "mtllib skin.mtl",
        "o first",
        *(f"v {row} 1 0 0" for row in TEXT_ROWS[:30]),
        "vt 0 0",
        "vt 1 1",
        "vn 0 0 1",
        "usemtl a",
        *first_faces,
        "o second",
        *(f" v\t{row} # note" for row in TEXT_ROWS[30:]),
        "usemtl b",
        *second_faces,
    ]
    return "\r\n".join(lines)


CONTENT_BY_FILE_NAME = {
    "text.ply": build_ply("ascii"),
    "crlf.PLY": build_ply("ascii").replace(b"\n", b"\r\n"),
    "no_faces.ply": build_ply("ascii", []),
    "little_endian.ply": build_ply("binary_little_endian"),
    "big_endian.ply": build_ply("binary_big_endian", []) + b"\n",
    **{f"lists_{ply_format}.ply": build_ply_with_vertex_lists(ply_format) for ply_format in PLY_FORMATS},
    "mesh.obj": build_obj(),
    "no_faces.OBJ": build_obj(with_faces=False),
    "plain.xyz": "\n".join(TEXT_ROWS),
    "colored.XYZ": "\n".join(f"{row} 255 {index} 0" for index, row in enumerate(TEXT_ROWS)),
    "header.xyz": "id,X,Y,Z\n" + "\n".join(f"{index},{row.replace(' ', ',')}" for index, row in enumerate(TEXT_ROWS)),
    "molecule.xyz": "60\nsoot\n" + "\n".join(f"C {row}" for row in TEXT_ROWS),
}


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_every_vertex_is_read_once_with_all_its_digits(tmp_path, file_name):
    dataset = load_content(tmp_path / file_name, CONTENT_BY_FILE_NAME[file_name])
    np.testing.assert_array_equal(dataset.values, POINTS)
    assert dataset.kind == "points"


@pytest.mark.parametrize("file_name", ["sphere.ply", "sphere.obj"])
def test_files_written_by_trimesh_are_read(tmp_path, file_name):
    sphere = trimesh.creation.icosphere(2)
    sphere.export(tmp_path / file_name)
    np.testing.assert_allclose(load_file(tmp_path / file_name).values, sphere.vertices, atol=1e-6)


@pytest.mark.parametrize("ply_format", PLY_FORMATS)
def test_ply_vertices_may_follow_other_elements(tmp_path, ply_format):
    header_lines = [
        "element camera 1",
        "property uchar id",
        f"element face {len(MIXED_FACES)}",
        "property list uchar int vertex_indices",
        "element vertex 60",
        *(f"property double {axis}" for axis in "xyz"),
    ]
    records = [("B", 7), *build_face_records(MIXED_FACES), *(("3d", *point) for point in POINTS.tolist())]
    dataset = load_content(tmp_path / "a.ply", encode_ply(ply_format, header_lines, records))
    np.testing.assert_array_equal(dataset.values, POINTS)


@pytest.mark.parametrize("file_name", ["text.ply", "mesh.obj"])
def test_materials_and_textures_are_never_opened(tmp_path, monkeypatch, file_name):
    (tmp_path / "skin.png").write_text("newmtl a")
    (tmp_path / "skin.mtl").write_text("newmtl a")
    opened_paths = []
    original_open = builtins.open

    def record_open(path, *args, **kwargs):
        opened_paths.append(str(path))
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", record_open)
    np.testing.assert_array_equal(load_content(tmp_path / file_name, CONTENT_BY_FILE_NAME[file_name]).values, POINTS)
    assert [path for path in opened_paths if "skin" in path] == []


@pytest.mark.parametrize(("settings", "space_name"), [({}, "points"), ({"types": {0: "integer"}}, "table")])
def test_lattice_is_a_point_cloud_unless_column_types_are_set(tmp_path, settings, space_name):
    content = "\n".join(f"{x} {y} {z}" for x, y, z in np.random.default_rng(0).integers(0, 9, (300, 3)))
    dataset = load_content(tmp_path / "a.xyz", content, **settings)
    assert dataset.kind == space_name

    rows = np.arange(300)
    config = find_dataset_modality(dataset, rows).resolve_space(Config(), dataset, rows)
    assert config.space.name == space_name


def test_columns_select_axes_and_nan_vertices_are_dropped(tmp_path):
    dataset = load_content(tmp_path / "a.obj", build_obj() + "\nv nan nan nan", columns=["z", "x"])
    np.testing.assert_array_equal(dataset.values, POINTS[:, [2, 0]])
    assert "Dropped 1 row" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.ply", b"", "no header"),
        ("a.ply", build_ply("binary_little_endian", [])[:-40], "cannot be read as PLY"),
        ("a.ply", build_ply_with_vertex_lists("binary_big_endian")[:-60], "ends after 58 of its 60"),
        ("a.ply", build_ply("ascii", [], declared_count=70), "ends after 60 of its 70"),
        ("a.ply", build_ply("ascii", declared_count=61), "have 5 values"),
        ("a.ply", build_ply("ascii").replace(b"float z", b"float w"), "no 'z'"),
        ("a.ply", build_ply("ascii").replace(b"float z", b"real z"), "unknown type 'real'"),
        ("a.ply", build_ply("ascii", declared_count=-1), "invalid line"),
        ("a.ply", build_ply("ascii", declared_count=0), "no vertices"),
        ("a.ply", build_ply("ascii", declared_count=10**12), "limit"),
        ("a.obj", bytes(range(256)), "no vertices"),
        ("a.obj", build_obj() + "\nv 1 2", "cannot be read as OBJ"),
        ("a.xyz", "\n".join([*TEXT_ROWS[:30], "1 oops 3", *TEXT_ROWS[30:]]), "line 31"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_malformed_file_raises_a_one_line_error(tmp_path, file_name, content, message):
    with pytest.raises(IfsgenError, match=message) as raised:
        load_content(tmp_path / file_name, content)
    assert "\n" not in str(raised.value)
