"""φ_k against exact arithmetic, enumeration of the cells, and the paper's size bounds."""

from fractions import Fraction
from itertools import product
from math import ceil, log2

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.spatial import Delaunay
from torch import nn

from ifsgen.constructor import AffineSystem, Polytope, indicator, lift, load_indicator, plan, resolve
from ifsgen.errors import IfsgenError

# The catalog systems that have a nice set, each with a level whose cells can be enumerated quickly.
ENUMERATION_LEVELS = {"cantor": 6, "cantor_dust": 3, "sierpinski": 4, "sierpinski_carpet": 2, "koch": 3, "menger": 2}


def is_accepted(phi, points):
    return phi(points).numpy() >= 0


def count_parameters(phi):
    return sum(parameter.numel() for parameter in phi.parameters())


def enumerate_membership(system, parts, k, points, scale):
    """Test membership of C_k by applying the inverse of every word, with each part of C₀ scaled about its center."""
    is_inside = np.zeros(len(points), bool)
    for vertices in map(np.array, parts):
        vertices = vertices.mean(0) + scale * (vertices - vertices.mean(0))
        triangulation = Delaunay(vertices) if system.dimension > 1 else None
        for word in product(range(system.map_count), repeat=k):
            preimages = points
            for map_index in word:
                preimages = np.linalg.solve(system.linear[map_index], (preimages - system.offset[map_index]).T).T
            is_in_box = ((preimages >= vertices.min(0)) & (preimages <= vertices.max(0))).all(1)
            is_inside[is_in_box] |= triangulation.find_simplex(preimages[is_in_box]) >= 0 if triangulation else True
    return is_inside


def assert_size_within_equation_31(system, phi):
    parts = phi.facts["nice_set"]
    face_count = max(Polytope.hull(np.array(part)).face_count for part in parts)
    faces_per_map = face_count * len(parts)
    width_bound = system.map_count * (max(system.dimension + faces_per_map, 2 * system.dimension) + faces_per_map)
    depth_bound = phi.k * (ceil(log2(face_count)) + ceil(log2(system.map_count * len(parts))) + 2)
    assert phi.width <= width_bound
    assert phi.depth <= depth_bound
    assert phi.facts["width_bound"] == width_bound
    assert phi.facts["depth_bound"] == depth_bound


def assert_matches_enumeration(system, phi, point_count=600):
    parts = phi.facts["nice_set"]
    extent = np.ptp(np.concatenate(parts), axis=0).max()
    # Perturb samples at every scale, so that each level has points to accept and points to reject.
    noise = np.random.default_rng(0).normal(size=(point_count, system.dimension))
    points = system.sample(point_count, seed=1) + extent * noise * np.logspace(-5, 0.5, point_count)[:, None]

    is_clearly_inside = enumerate_membership(system, parts, phi.k, points, scale=0.999)
    is_clearly_outside = ~enumerate_membership(system, parts, phi.k, points, scale=1.001)
    assert is_clearly_inside.any()
    assert is_clearly_outside.any()
    accepted = is_accepted(phi, points)
    assert accepted[is_clearly_inside].all()
    assert not accepted[is_clearly_outside].any()
    assert_size_within_equation_31(system, phi)


def is_in_cantor_level(x, k):
    for _ in range(k):
        if not (0 <= x <= Fraction(1, 3) or Fraction(2, 3) <= x <= 1):
            return False
        x = 3 * x if x <= Fraction(1, 3) else 3 * x - 2
    return True


@pytest.mark.parametrize("k", [*range(1, 16), 24])
def test_cantor_network_agrees_with_rational_arithmetic(k):
    phi = indicator("cantor", k)
    assert phi.width <= 10
    assert phi.depth <= 4 * k

    rng = np.random.default_rng(k)
    left_endpoints = [
        sum(Fraction(2 * int(bit), 3**position) for position, bit in enumerate(bits, 1))
        for bits in rng.integers(0, 2, (30, k))
    ]
    relative_offsets = [Fraction(numerator, 20) for numerator in (-30, -10, -1, 1, 10, 19, 21, 30, 50)]
    points = [float(left + offset / 3**k) for left in left_endpoints for offset in relative_offsets]
    points += list(rng.uniform(-1, 2, 50))
    assert is_accepted(phi, points).tolist() == [is_in_cantor_level(Fraction(x), k) for x in points]

    # C_k is closed, so rounding must not reject the endpoints of its intervals.
    endpoints = [float(left + Fraction(end, 3**k)) for left in left_endpoints for end in (0, 1)]
    assert is_accepted(phi, endpoints).all()


@pytest.mark.parametrize(("name", "k"), ENUMERATION_LEVELS.items())
def test_catalog_networks_agree_with_enumeration(name, k):
    assert_matches_enumeration(resolve(name), indicator(name, k))


def test_lifted_dragon_agrees_with_enumeration():
    assert_matches_enumeration(lift("dragon"), indicator("dragon", 3, lift=True))


# The search for a nice set takes half a minute for some 3-D systems, so it gets one fixed example in that dimension.
DIMENSION_AND_SEARCH = st.sampled_from([(1, False), (1, True), (2, False), (2, True), (3, False)])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(DIMENSION_AND_SEARCH, st.integers(1, 3), st.integers(1, 3), st.integers(0, 10**6))
@example((3, True), 3, 3, 2)
def test_random_nice_systems_agree_with_enumeration(dimension_and_search, map_count, k, seed):
    """Each map rotates, reflects and scales the cube [−1, 1]ᵈ into its own box of a 3 × … × 3 grid."""
    dimension, use_search = dimension_and_search
    rng = np.random.default_rng(seed)
    rotations = np.linalg.qr(rng.normal(size=(map_count, dimension, dimension))).Q
    linear = rotations * rng.uniform(0.5, 1, (map_count, 1, dimension))
    linear *= rng.choice([-0.3, 0.3], (map_count, 1, 1)) / np.abs(linear).sum(2).max(1)[:, None, None]
    offset = rng.permutation(list(product([-2 / 3, 0, 2 / 3], repeat=dimension)))[:map_count]
    cube = list(product([-1, 1], repeat=dimension))
    system = AffineSystem(linear, offset, nice_set=None if use_search else [cube])

    phi = indicator(system, k, recurrent=bool(seed % 2))
    assert phi.facts["exact"]
    assert_matches_enumeration(system, phi, point_count=300)


def test_search_finds_a_union_if_no_convex_set_is_nice():
    # The convex hull of the second cell lies inside a gap of the first cell.
    system = AffineSystem([[[0.45]], [[0.02]], [[0.1]]], [[0], [0.3], [0.9]])
    phi = indicator(system, 2)
    assert phi.facts["exact"]
    assert len(phi.facts["nice_set"]) > 1
    assert_matches_enumeration(system, phi)


@pytest.mark.parametrize("name", ["cantor", "sierpinski", "menger"])
def test_distant_and_nan_points_are_rejected(name):
    phi = indicator(name, 6)
    directions = np.random.default_rng(0).normal(size=(60, resolve(name).dimension))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    assert (phi(directions * np.logspace(0.5, 100, 60)[:, None]) < 0).all()
    assert not is_accepted(phi, directions * np.nan).any()


def test_recurrent_network_equals_the_unrolled_stack_of_linear_and_relu_layers():
    recurrent = indicator("koch", 4)
    unrolled = indicator("koch", 4, recurrent=False)
    stack = unrolled.sequential()
    assert {type(layer) for layer in stack} == {nn.Linear, nn.ReLU}
    assert sum(isinstance(layer, nn.ReLU) for layer in stack) == recurrent.depth

    points = torch.from_numpy(resolve("koch").sample(3000) * 1.01)  # enough for the column-major path
    torch.testing.assert_close(recurrent(points), stack(points)[:, 0])
    torch.testing.assert_close(recurrent.levels(points)[:, 1], indicator("koch", 2)(points))

    assert count_parameters(recurrent) == count_parameters(indicator("koch", 1))
    assert count_parameters(recurrent) < count_parameters(unrolled) / 3


def test_building_preserves_the_global_random_state():
    rng_state = torch.get_rng_state()
    indicator("cantor_dust", 12)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_network_accepts_any_float_dtype_and_batch_shape():
    phi = indicator("cantor_dust", 12)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        values = phi(torch.tensor([[[0.25, 0.75], [0.25, 0.5]]], dtype=dtype))
        assert (values >= 0).tolist() == [[True, False]]
        assert not values.requires_grad
    assert phi(torch.zeros(0, 2)).shape == (0,)


def test_network_rejects_a_wrong_dimension_and_a_cast_to_float32():
    phi = indicator("cantor_dust", 12)
    with pytest.raises(IfsgenError, match="rows of 2 coordinates"):
        phi(torch.zeros(4, 3))
    with pytest.raises(IfsgenError, match="below float64"):
        phi.float()(torch.zeros(4, 2))


def test_gradient_is_the_slope_of_the_tent_function():
    points = torch.tensor([0.05, 0.3] * 600, requires_grad=True)
    indicator("cantor", 1)(points).sum().backward()
    torch.testing.assert_close(points.grad, torch.tensor([1.0, -1.0] * 600))


def test_lemma_1_network_converges_to_the_closed_indicator():
    phi = indicator("cantor", 2)
    points = torch.tensor([[0], [0.05], [1 / 9], [0.12], [0.5]], dtype=torch.float64)
    assert phi.closed_indicator(1e6)(points)[:, 0].tolist() == pytest.approx([1, 1, 1, 0, 0], abs=1e-9)
    assert phi.closed_indicator(10)(points)[3, 0] == pytest.approx(1)


def test_theorem_2_network_converges_to_the_open_indicator():
    points = torch.tensor([[0.125, 0.05], [0.1, 0], [0.5, 0], [0.25, 0.15], [0.5, 0.3], [5, 5]], dtype=torch.float64)
    open_indicator = indicator("sierpinski", 2).open_indicator(1e-6)
    assert open_indicator(points)[:, 0].tolist() == pytest.approx([1, 0, 0, 0, 0, 0], abs=1e-8)

    samples = resolve("sierpinski").sample(5000)
    assert is_accepted(indicator("sierpinski", 4, delta=0.05), samples).mean() < 0.99
    assert is_accepted(indicator("sierpinski", 4, delta=1e-6), samples).mean() > 0.999


def test_level_beyond_float64_precision_names_the_limiting_map():
    system = AffineSystem([[[0.4]], [[0.01]]], [[0], [0.99]])
    max_k = plan(system).max_k
    assert is_accepted(indicator(system, max_k), system.sample(1000)).all()
    with pytest.raises(IfsgenError, match=f"precision of float64.*map 2.*k ≤ {max_k}"):
        indicator(system, max_k + 1)


@pytest.mark.parametrize(("name", "value"), [("k", 0), ("k", 2.5), ("k", 10**9), ("delta", 0), ("delta", np.nan)])
def test_invalid_argument_is_named_in_the_error(name, value):
    with pytest.raises(IfsgenError, match=f"^{name} is"):
        indicator("koch", **({"k": 2} | {name: value}))


@pytest.mark.parametrize("recurrent", [True, False])
def test_save_and_load_preserve_the_network(tmp_path, recurrent):
    phi = indicator("sierpinski", np.int64(3), recurrent=recurrent)
    phi.save(tmp_path / "phi.safetensors")
    loaded = load_indicator(tmp_path / "phi.safetensors")

    points = resolve("koch").sample(100)
    assert torch.equal(phi(points), loaded(points))
    assert (loaded.width, loaded.depth, loaded.recurrent, loaded.facts) == (phi.width, phi.depth, recurrent, phi.facts)


def test_load_rejects_other_files(tmp_path):
    (tmp_path / "text").write_text("not a network")
    safetensors.torch.save_file({"weight": torch.zeros(2)}, tmp_path / "other")
    for file_name in ("text", "other", "missing"):
        with pytest.raises(IfsgenError, match="cannot load"):
            load_indicator(tmp_path / file_name)
